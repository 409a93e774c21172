-- Categorical data: CACTUS, ROCK, STIRR and a mixture model.

CREATE MODEL cactus AS 'categorical.jobs.cactus.CactusModel';
CREATE MODEL rock AS 'categorical.jobs.rock.RockModel';
CREATE MODEL categorical AS 'categorical.jobs.mixture.MixtureModel';

-- Whether text, or a list of text, may have a collation of its own. Only get_type shows one.
CREATE MACRO _dc_is_collated(_dc_value) AS starts_with(typeof(_dc_value), 'VARCHAR')
AND get_type(_dc_value) <> get_type(NULL::VARCHAR) AND get_type(_dc_value) <> get_type(NULL::VARCHAR[]);

-- One struct with _dc_is_collated for each column of _dc_source. It reads no rows.
CREATE MACRO _dc_find_collated_columns(_dc_caller) AS TABLE
SELECT _dc_flags FROM (
    SELECT _dc_is_collated(COLUMNS(_dc_no_rows.*)) AS "\0" FROM (SELECT 1) LEFT JOIN (FROM _dc_source LIMIT 0) _dc_no_rows ON true
) _dc_flags;

-- Runs a CACTUS or STIRR job on the named columns of _dc_source.
CREATE MACRO _dc_run_summary_job(_dc_caller, _dc_job, _dc_column_names, _dc_arguments) AS TABLE
FROM _dc_fit(_dc_caller, _dc_job, _dc_column_names, _dc_add_memory_limit(_dc_arguments));

CREATE FUNCTION _dc_inter_summary RETURNS TABLE (
    attr_a VARCHAR, value_a VARCHAR, attr_b VARCHAR, value_b VARCHAR, support BIGINT, expected DOUBLE, score DOUBLE
);

CREATE JOB cactus_inter AS 'categorical.jobs.pair_summaries.build_inter_summary';

-- The inter-attribute summary of CACTUS: pairs of values that share more rows than expected, most significant first.
-- Example: FROM cactus_inter('orders', ['channel', 'department', 'payment'])
CREATE MACRO cactus_inter(source REPEATABLE_SOURCE, columns := NULL, alpha := NULL, expect := 'marginal', seed := 0) AS TABLE
SELECT unnest(_dc_inter_summary(_dc_token), max_depth := 2) FROM _dc_run_summary_job(
    _dc_caller, 'cactus_inter', columns, {'columns': columns, 'alpha': alpha, 'expect': expect, 'seed': seed}
);

CREATE FUNCTION _dc_intra_summary RETURNS TABLE (attr VARCHAR, value_a VARCHAR, value_b VARCHAR, via VARCHAR, similarity BIGINT);

CREATE JOB cactus_intra AS 'categorical.jobs.pair_summaries.build_intra_summary';

-- The intra-attribute summary of CACTUS: for two values of one column, how many values of another are strongly
-- connected with both.
-- Example: FROM cactus_intra('orders', ['channel', 'department', 'payment'])
CREATE MACRO cactus_intra(source REPEATABLE_SOURCE, columns := NULL, alpha := NULL, expect := 'marginal', seed := 0) AS TABLE
SELECT unnest(_dc_intra_summary(_dc_token), max_depth := 2) FROM _dc_run_summary_job(
    _dc_caller, 'cactus_intra', columns, {'columns': columns, 'alpha': alpha, 'expect': expect, 'seed': seed}
);

CREATE FUNCTION _dc_cactus_model RETURNS TABLE (
    cluster INTEGER, support BIGINT, expected DOUBLE, region STRUCT(key VARCHAR, value VARCHAR[])[], predicate VARCHAR,
    description VARCHAR, n BIGINT, model VARCHAR
);

CREATE JOB cactus_fit AS 'categorical.jobs.cactus.fit_cactus';

-- Finds regions, a set of values in each of some columns, with far more rows than expected for independent columns.
-- Example: SELECT cluster, support, expected, predicate FROM cactus_fit('orders')
CREATE MACRO cactus_fit(
    source REPEATABLE_SOURCE, columns := NULL, alpha := NULL, expect := 'marginal', kappa := 2, subspace := true, min_values := 1,
    min_support := NULL, max_clusters := NULL, seed := 0
) AS TABLE
SELECT * REPLACE (map_from_entries(region) AS region) FROM (
    SELECT unnest(_dc_cactus_model(_dc_token), max_depth := 2)
    FROM _dc_run_summary_job(_dc_caller, 'cactus_fit', columns, {
        'columns': columns, 'alpha': alpha, 'expect': expect, 'kappa': kappa, 'subspace': subspace,
        'min_values': min_values, 'min_support': min_support, 'max_clusters': max_clusters, 'seed': seed,
        'is_collated': (FROM _dc_find_collated_columns(_dc_caller))
    })
);

-- Labels each row with the best CACTUS region that it matches, or NULL.
-- Example: FROM cactus_cluster('orders')
CREATE MACRO cactus_cluster AS LABELS OF cactus_fit;

CREATE FUNCTION _dc_stirr_basins RETURNS TABLE (basin INTEGER, attr VARCHAR, value VARCHAR, weight DOUBLE);

CREATE JOB stirr AS 'categorical.jobs.pair_summaries.run_stirr';

-- Computes STIRR's value weights. From the second basin on, the large positive and large negative weights form two groups.
-- Example: FROM stirr('orders') WHERE basin = 2 ORDER BY weight
CREATE MACRO stirr(source REPEATABLE_SOURCE, columns := NULL, basins := 2, combine := 'sum', p := 3, iterations := 100, seed := 0)
AS TABLE
SELECT unnest(_dc_stirr_basins(_dc_token), max_depth := 2)
FROM _dc_run_summary_job(_dc_caller, 'stirr', columns, {
    'columns': columns, 'basins': basins, 'combine': combine, 'p': p, 'iterations': iterations, 'seed': seed
});

CREATE FUNCTION _dc_rock_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, predicate VARCHAR, description VARCHAR, rule_precision DOUBLE, rule_recall DOUBLE,
    items STRUCT(key VARCHAR, value VARCHAR[])[], members INTEGER[][], copies BIGINT[], model VARCHAR
);

CREATE JOB rock_fit AS 'categorical.jobs.rock.fit_rock_model';

-- Fits ROCK to categorical columns, or to one list column of basket items. Rows are neighbours if their Jaccard
-- similarity is at least theta, and those with many neighbours in common are merged.
-- Example: SELECT cluster, n, description FROM rock_fit('orders', k := 2, theta := 0.5)
CREATE MACRO rock_fit(source REPEATABLE_SOURCE, columns := NULL, k := NULL, theta := NULL, min_size := NULL, seed := 0) AS TABLE
SELECT * REPLACE (map_from_entries(items) AS items) FROM (
    SELECT unnest(_dc_rock_model(_dc_token), max_depth := 2)
    FROM _dc_fit(_dc_caller, 'rock_fit', columns, {
        'columns': columns, 'k': k, 'theta': theta, 'min_size': min_size, 'seed': seed,
        'is_collated': (FROM _dc_find_collated_columns(_dc_caller))
    })
);

-- Labels each row by ROCK. A row with no neighbour in any cluster is an outlier, and gets NULL.
-- Example: FROM rock_cluster('orders', k := 2, theta := 0.5)
CREATE MACRO rock_cluster AS LABELS OF rock_fit;

CREATE FUNCTION _dc_mixture_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, predicate VARCHAR, description VARCHAR, rule_precision DOUBLE, rule_recall DOUBLE,
    weight DOUBLE, shares STRUCT(key VARCHAR, value STRUCT(key VARCHAR, value DOUBLE)[])[], model VARCHAR
);

CREATE JOB categorical_fit AS 'categorical.jobs.mixture.fit_categorical';

-- Partitions the rows into k clusters by their categorical values. Continuous columns are binned.
-- Example: SELECT cluster, n, description FROM categorical_fit('orders', k := 3)
CREATE MACRO categorical_fit(source REPEATABLE_SOURCE, columns := NULL, k := NULL, seed := 0, min_k := NULL, max_k := NULL) AS TABLE
SELECT * REPLACE (
    map_from_entries([{'key': _dc_entry.key, 'value': map_from_entries(_dc_entry.value)} FOR _dc_entry IN shares]) AS shares
) FROM (
    SELECT unnest(_dc_mixture_model(_dc_token), max_depth := 2)
    FROM _dc_fit(_dc_caller, 'categorical_fit', columns, {
        'columns': columns, 'k': k, 'seed': seed, 'min_k': min_k, 'max_k': max_k,
        'is_collated': (FROM _dc_find_collated_columns(_dc_caller))
    })
);

-- Labels each row with its most likely cluster.
-- Example: FROM categorical_cluster('orders', k := 3)
CREATE MACRO categorical_cluster AS LABELS OF categorical_fit;
