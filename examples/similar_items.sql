-- The nearest neighbors of two items. Run with: duckclust -f examples/similar_items.sql

-- Synthetic items with twelve features. Those of one category agree in four features, and vary in the rest.
CREATE TABLE items AS
SELECT id, ['lamp', 'chair', 'rug'][id % 3 + 1] AS category,
       [if(j // 4 = id % 3, 3 + hash(id, j) % 100 / 1000, hash(id || ' ' || j) % 1000 / 250) FOR j IN range(12)] AS features
FROM range(30000) _(id);

SELECT cluster, n, dimensions FROM subspace_fit('items', ['features']);

CREATE TABLE item_index AS FROM subspace_index('items', 'id', ['features']);

WITH query_items AS (FROM items WHERE id IN (1, 11))
SELECT result.id, result.category, rank, neighbor_id, items.category AS neighbor_category, round(neighbor_distance, 2) AS distance
FROM subspace_search('query_items', 'item_index', k := 4) result JOIN items ON items.id = neighbor_id
WHERE rank > 1 ORDER BY result.id, rank;
