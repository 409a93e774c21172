-- Segments of orders, each with the WHERE clause that selects it. Run with: duckclust -f examples/segments.sql

-- Synthetic orders: a quarter follow one pattern, a quarter another, and the rest are random.
CREATE TABLE orders AS
SELECT id,
       CASE id % 4 WHEN 0 THEN 'app' WHEN 1 THEN 'store' ELSE ['app', 'web', 'store', 'phone'][a % 4 + 1] END AS channel,
       CASE id % 4 WHEN 0 THEN ['games', 'music'][b % 2 + 1] WHEN 1 THEN 'garden'
            ELSE ['games', 'music', 'garden', 'tools', 'food', 'books'][b % 6 + 1] END AS department,
       CASE id % 4 WHEN 0 THEN 'wallet' WHEN 1 THEN 'cash' ELSE ['wallet', 'cash', 'card', 'invoice'][c % 4 + 1] END AS payment
FROM (SELECT id, id // 4 AS a, id // 16 AS b, id // 96 AS c FROM range(7680) _(id));

CREATE TABLE segments AS FROM cactus_fit('orders', ['channel', 'department', 'payment'], max_clusters := 2);
SELECT cluster, support, round(support / expected, 1) AS lift, predicate FROM segments;

-- A predicate is plain SQL, for any tool that can filter.
SET VARIABLE largest = (SELECT predicate FROM segments WHERE cluster = 1);
SELECT count(*) AS orders_in_segment_1 FROM query('FROM orders WHERE ' || getvariable('largest'));
