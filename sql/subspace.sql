-- Subspace clustering: clusters that are dense in a subset of the dimensions.

CREATE MODEL subspace AS 'subspace.jobs.model.BoxModel';
CREATE MODEL mafia AS 'subspace.jobs.model.BoxModel';
CREATE MODEL clique AS 'subspace.jobs.model.BoxModel';

CREATE FUNCTION _dc_get_box_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, dimensions VARCHAR[], predicate VARCHAR, description VARCHAR,
    positions INTEGER[], low DOUBLE[][], high DOUBLE[][], model VARCHAR
);

CREATE JOB subspace_fit AS 'subspace.jobs.fitting.fit_subspace';

-- Finds boxes with significantly more rows than expected, each in its own subspace. It needs no density threshold.
-- Example: SELECT cluster, n, dimensions, predicate FROM subspace_fit('items', ['vec'])
CREATE MACRO subspace_fit(source REPEATABLE_SOURCE, columns := NULL, max_clusters := 50, scale := 'auto', seed := 0) AS TABLE
SELECT unnest(_dc_get_box_model(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'subspace_fit', columns, {
    'columns': columns, 'max_clusters': max_clusters, 'scale': scale, 'seed': seed
});

-- Labels each row with its subspace cluster.
-- Example: FROM subspace_cluster('items', ['vec'])
CREATE MACRO subspace_cluster AS LABELS OF subspace_fit;

CREATE JOB mafia_fit AS 'subspace.jobs.fitting.fit_mafia';

-- Finds subspace clusters by MAFIA. A unit of its adaptive grid is dense with alpha times its uniform row count,
-- and adjacent windows merge if their histogram maxima differ by at most the fraction beta.
-- Example: SELECT cluster, n, dimensions, predicate FROM mafia_fit('items', ['vec'])
CREATE MACRO mafia_fit(source REPEATABLE_SOURCE, columns := NULL, alpha := 1.5, beta := 0.25, scale := 'auto', seed := 0) AS TABLE
SELECT unnest(_dc_get_box_model(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'mafia_fit', columns, {
    'columns': columns, 'alpha': alpha, 'beta': beta, 'scale': scale, 'seed': seed
});

-- Labels each row by MAFIA.
-- Example: FROM mafia_cluster('items', ['vec'])
CREATE MACRO mafia_cluster AS LABELS OF mafia_fit;

CREATE JOB clique_fit AS 'subspace.jobs.fitting.fit_clique';

-- Finds subspace clusters by CLIQUE. Each dimension has xi equal intervals, and a unit is dense with the fraction tau
-- of the rows: by default, slightly above 1 / xi.
-- Example: SELECT cluster, n, dimensions, predicate FROM clique_fit('items', ['vec'], xi := 10, tau := 0.2)
CREATE MACRO clique_fit(source REPEATABLE_SOURCE, columns := NULL, xi := 10, tau := NULL, scale := 'auto', seed := 0) AS TABLE
SELECT unnest(_dc_get_box_model(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'clique_fit', columns, {
    'columns': columns, 'xi': xi, 'tau': tau, 'scale': scale, 'seed': seed
});

-- Labels each row by CLIQUE.
-- Example: FROM clique_cluster('items', ['vec'])
CREATE MACRO clique_cluster AS LABELS OF clique_fit;

CREATE FUNCTION _dc_get_selected_clusters RETURNS TABLE (
    cluster INTEGER, n BIGINT, dimensions VARCHAR[], predicate VARCHAR, description VARCHAR,
    positions INTEGER[], low DOUBLE[][], high DOUBLE[][], value DOUBLE, weight BIGINT, model VARCHAR
);

CREATE JOB subspace_select AS 'subspace.jobs.selecting.select_clusters';

-- Selects the clusters of a subspace model for search: the highest total value within max_clusters and a weight
-- budget, or few clusters that retain the fraction min_relevance of each query's relevance.
-- Example: WITH m AS (FROM mafia_fit('items', ['vec'])) FROM subspace_select('items', 'm', max_clusters := 1)
CREATE MACRO subspace_select(
    source REPEATABLE_SOURCE, model MODEL, max_clusters := NULL, budget := NULL, min_relevance := NULL, relevance := 'mahalanobis',
    dimension_relevance := 'size', metric := 'euclidean', scale := 'auto', seed := 0
) AS TABLE
SELECT unnest(_dc_get_selected_clusters(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'subspace_select', NULL, {
    'max_clusters': max_clusters, 'budget': budget, 'min_relevance': min_relevance, 'relevance': relevance,
    'dimension_relevance': dimension_relevance, 'metric': metric, 'scale': scale, 'seed': seed
}, (FROM _dc_collect_model(_dc_caller)));
