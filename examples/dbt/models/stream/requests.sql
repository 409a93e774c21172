-- A synthetic source table with one request a minute. A third class appears on the eighth day.
{{ config(materialized='table') }}

SELECT TIMESTAMP '2026-03-02' + to_minutes(i) AS ts,
       [40, 220, 900][class_id] + hash(i) % 30 AS latency, [2, 30, 8][class_id] + hash(-i) % 20 / 10 AS kilobytes
FROM (SELECT i, 1 + i % if(i < 7 * 1440, 2, 3) AS class_id FROM range({{ var('days') }} * 1440) _(i))
