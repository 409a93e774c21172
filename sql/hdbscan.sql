-- HDBSCAN: clusters of any shape, and noise.

CREATE MODEL hdbscan AS 'hdbscan.jobs.model.DensityModel';

CREATE FUNCTION _dc_get_hdbscan_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], max_distance DOUBLE, points DOUBLE[], reachabilities DOUBLE[],
    noise_points DOUBLE[], model VARCHAR, statistics VARCHAR, description VARCHAR
);

CREATE JOB hdbscan_fit AS 'hdbscan.jobs.fitting.fit_model';

-- Finds dense clusters of any shape in numeric columns, or in one list column, by HDBSCAN. It needs no k.
-- Example: SELECT cluster, n, center FROM hdbscan_fit('customers', ['age', 'spend'])
CREATE MACRO hdbscan_fit(
    source REPEATABLE_SOURCE, columns := NULL, min_cluster_size := NULL, scale := 'auto', seed := 0, min_samples := NULL,
    column_weights := NULL, weight_column := NULL, missing := 'use'
) AS TABLE
SELECT unnest(_dc_get_hdbscan_model(_dc_token), max_depth := 2)
FROM _dc_fit(
    _dc_caller, 'hdbscan_fit',
    CASE WHEN columns IS NOT NULL THEN (columns, weight_column) END,
    {
        'columns': columns, 'min_cluster_size': min_cluster_size, 'scale': scale, 'seed': seed, 'min_samples': min_samples,
        'column_weights': column_weights, 'weight_column': weight_column, 'missing': missing,
        'is_summarized': _dc_caller = 'hdbscan_fit'
    }
);

-- Labels each row by HDBSCAN. Noise gets NULL.
-- Example: FROM hdbscan_cluster('customers', ['age', 'spend'], min_cluster_size := 20)
CREATE MACRO hdbscan_cluster AS LABELS OF hdbscan_fit;
