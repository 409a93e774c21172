"""A feed that is ingested every five minutes, and its last hour compared with the same hour a week before."""

from datetime import datetime, timedelta

import duckclust

con = duckclust.connect()  # A scheduled job would open a file. The snapshot table is the only state.

# A synthetic request every ten seconds. On the last day, a third of them are slow.
con.execute("""
    CREATE TABLE requests AS
    SELECT TIMESTAMP '2026-03-02' + to_seconds(10 * i) AS ts,
           [40, 220, 900][class_id] + hash(i) % 30 AS latency, [2, 30, 8][class_id] + hash(-i) % 20 / 10 AS kilobytes
    FROM (SELECT i, 1 + i % if(i < 7 * 8640, 2, 3) AS class_id FROM range(8 * 8640) _(i))
""")

now = datetime(2026, 3, 9, 23)
con.execute(
    """CREATE TABLE snapshots AS WITH history AS (FROM requests WHERE ts < ?)
       FROM clustream_fit('history', 'ts', tick := INTERVAL 5 MINUTE, q := 20, keep := INTERVAL 8 DAY)""",
    [now],
)
for _ in range(12):
    con.execute(
        """CREATE OR REPLACE TABLE snapshots AS WITH batch AS (FROM requests WHERE ts >= ? AND ts < ?)
           FROM clustream_update('batch', 'snapshots')""",
        [now, now := now + timedelta(minutes=5)],
    )

con.sql(
    """SELECT change, n, round(center[1]) AS latency, round(center[2]) AS kilobytes
       FROM clustream_evolution('snapshots', before := $now - INTERVAL 7 DAY, horizon := INTERVAL 1 HOUR)""",
    params={"now": now},
).show()
