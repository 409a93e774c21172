-- A synthetic source table for one month. The largest segment changes in month 2, and a fourth appears in month 3.
{{ config(materialized='table') }}

SELECT i AS id, segment_name, age + hash(i, {{ var('month') }}) % 8 AS age, spend + hash(-i, {{ var('month') }}) % 150 AS spend
FROM (VALUES
    ('students', 20, 200, 0, [900, 300, 300]), ('families', 40, 900, 1000, [600, 600, 600]),
    ('retirees', 68, 400, 2000, [300, 900, 900]), ('executives', 55, 1700, 3000, [0, 0, 450])
) segments(segment_name, age, spend, first_id, sizes), range(first_id, first_id + sizes[least({{ var('month') }}, 3)]) _(i)
