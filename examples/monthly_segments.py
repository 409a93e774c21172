"""Fuzzy customer segments, updated with each month's rows."""

import duckclust

con = duckclust.connect()

# Synthetic customers. Students spend more each month, pensioners leave after month 2, and big spenders come in month 4.
con.execute("""
    CREATE TABLE customers AS
    SELECT month, [22, 41, 70, 52][segment] + hash(id) % 7 AS age,
           [200 + 25 * month, 1400, 650, 2600][segment] + hash(id, month) % 200 AS spend
    FROM (SELECT id, id % 4 + 1 AS segment FROM range(800) _(id)), range(7) __(month)
    WHERE NOT (segment = 3 AND month > 2) AND NOT (segment = 4 AND month < 4);

    CREATE TABLE segments AS WITH first AS (FROM customers WHERE month = 0) FROM fuzzy_fit('first', ['age', 'spend']);
""")
for month in range(1, 7):
    con.execute(
        """CREATE OR REPLACE TABLE segments AS WITH batch AS (FROM customers WHERE month = ?)
           FROM fuzzy_update('batch', 'segments', decay := 0.5)""",
        [month],
    )

con.sql("""
    SELECT cycle AS month, cluster, event, round(center[1]) AS age, round(center[2]) AS spend
    FROM fuzzy_history('segments') WHERE event <> 'unchanged' ORDER BY ALL
""").show()
