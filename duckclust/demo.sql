-- The synthetic tables of `duckclust demo`, which the examples in the docs run on.

-- Pseudo-random values from MD5, which unlike hash() is the same in every DuckDB version.
CREATE OR REPLACE TEMP MACRO sample_uniform(row_id, salt) AS
    (md5_number(row_id || '/' || salt) % 1000003 + 0.5)::DOUBLE / 1000003;
CREATE OR REPLACE TEMP MACRO sample_normal(row_id, salt) AS
    sqrt(-2 * ln(sample_uniform(row_id, salt))) * cos(2 * pi() * sample_uniform(row_id, salt || '+'));

-- Four transients at random times: a dip, a dip after a spike, a rise, and a rise that later rings.
CREATE TABLE trace AS
SELECT id, ['dip', 'spike and dip', 'rise', 'ringing rise'][class_id] AS label,
       list(round(sample_normal(id, t) / 60 + CASE
           WHEN class_id <= 2 THEN (class_id - 1) * 2 * exp(-pow(t - onset + 6, 2) / 12) - if(t < onset, 0, exp((onset - t) / 40))
           ELSE 1 / (1 + exp((onset - t) / 5)) + (class_id - 3) * 0.25 * sin((t - onset) / 2.5) * exp(-pow(t - onset - 90, 2) / 300)
       END, 3) ORDER BY t ASC) AS series
FROM (SELECT id, id % 4 + 1 AS class_id, 50 + 60 * sample_uniform(id, 'onset') AS onset FROM range(1, 201) _(id)), range(275) __(t)
GROUP BY id, class_id ORDER BY id ASC;

-- Three customer segments, in two months.
CREATE OR REPLACE TEMP MACRO generate_customers(first_id, last_id) AS TABLE
SELECT id, round([24, 41, 67][id % 3 + 1] + 3 * sample_normal(id, 'age'))::INTEGER AS age,
       round([300, 1400, 650][id % 3 + 1] + 70 * sample_normal(id, 'spend'), 2) AS spend
FROM range(first_id, last_id + 1) _(id);
CREATE TABLE customers AS FROM generate_customers(1, 600);
CREATE TABLE new_customers AS FROM generate_customers(601, 900);

-- Two thirds of the orders follow one of two patterns, and the rest are random.
CREATE TABLE orders AS
SELECT id,
       ['app', 'web', 'store', 'phone'][1 + floor([0, 2, 0][pattern_id] + [2, 1, 4][pattern_id] * sample_uniform(id, 1))::INTEGER] AS channel,
       ['games', 'music', 'garden', 'tools', 'food', 'books'][1 + floor([0, 2, 0][pattern_id] + [2, 2, 6][pattern_id] * sample_uniform(id, 2))::INTEGER] AS department,
       ['wallet', 'cash', 'card', 'invoice'][1 + floor([0, 1, 0][pattern_id] + [1, 2, 4][pattern_id] * sample_uniform(id, 3))::INTEGER] AS payment
FROM (SELECT id, id % 3 + 1 AS pattern_id FROM range(1, 3001) _(id));

-- A request a minute for two weeks, and then one more day. A third class of request appears in the second week.
CREATE OR REPLACE TEMP MACRO generate_events(first_day, last_day) AS TABLE
SELECT TIMESTAMP '2026-03-02' + to_minutes(minute) AS ts,
       round([40, 220, 600][class_id] + 12 * sample_normal(minute, 'latency'), 1) AS latency,
       round([2, 30, 8][class_id] + sample_normal(minute, 'size') / 2, 2) AS kilobytes
FROM (SELECT minute, 1 + minute % if(minute < 7 * 1440, 2, 3) AS class_id FROM range(first_day * 1440, (last_day + 1) * 1440) _(minute));
CREATE TABLE events AS FROM generate_events(0, 13);
CREATE TABLE new_events AS FROM generate_events(14, 14);

-- Vectors of eight numbers. One group is tight in elements 1 to 3, another in 5 to 8, and the rest are uniform.
CREATE TABLE items AS
SELECT id, [CASE WHEN id % 3 = 0 AND j <= 3 THEN 0.2 + sample_uniform(id, j) / 10
                 WHEN id % 3 = 1 AND j >= 5 THEN 0.6 + sample_uniform(id, j) / 10
                 ELSE sample_uniform(id, j) END FOR j IN range(1, 9)]::FLOAT[] AS vec
FROM range(1, 6001) _(id);
CREATE TABLE queries AS SELECT id AS query_id, vec FROM items WHERE id <= 3;

-- Hourly readings from 30 sensors for four days, in long form: a daily wave, a morning peak or a sawtooth.
CREATE TABLE readings AS
SELECT 'sensor ' || sensor AS sensor, TIMESTAMP '2026-03-02' + to_hours(hour) AS ts,
       round(10 + sensor + sample_normal(sensor, hour) / 10
             + [sin(hour * pi() / 12), 3 * exp(-pow(hour % 24 - 8, 2) / 4), hour % 8 / 4::DOUBLE][sensor % 3 + 1], 3) AS value
FROM range(1, 31) _(sensor), range(96) __(hour);
