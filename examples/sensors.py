"""From hourly readings in long form to groups of sensors, each described in words, and a plot."""

import duckclust
from duckclust import plot

con = duckclust.connect()

# 90 synthetic sensors for a week. A third once spiked, a third once dropped out, and one reading in 500 is missing.
con.execute("""
    CREATE TABLE readings AS
    SELECT sensor, ['steady', 'spiked', 'dropped out'][sensor % 3 + 1] AS behavior,
           TIMESTAMP '2026-03-02' + to_hours(hour) AS ts,
           20 + sensor + sin(hour * pi() / 12) + hash(sensor, hour) % 100 / 400
              + if(behavior = 'spiked', 5 * exp(-pow(hour - onset, 2) / 2), 0)
              - if(behavior = 'dropped out' AND hour BETWEEN onset AND onset + 9, 4, 0) AS celsius
    FROM (SELECT sensor, 20 + sensor * 37 % 120 AS onset FROM range(90) _(sensor)), range(168) __(hour)
    WHERE hash(hour, sensor, 'lost') % 500 > 0;

    CREATE TABLE weeks AS
    FROM to_series('readings', ['sensor', 'behavior'], 'ts', 'celsius', INTERVAL 1 HOUR, fill := 'linear');
    CREATE TABLE model AS FROM ushapelet_fit('weeks', k := 3);
""")
con.sql("SELECT cluster, description FROM cluster_rules('model')").show(max_width=150)
con.sql(
    "SELECT cluster, behavior, count(*) AS n FROM cluster_predict('weeks', 'model') GROUP BY ALL ORDER BY ALL"
).show()
plot.series(con, "weeks", "model").savefig("sensors.png")
