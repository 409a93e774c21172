-- Plain k-means.

CREATE MODEL kmeans AS 'models.centers.CenterModel';

CREATE FUNCTION _dc_get_kmeans_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], model VARCHAR, statistics VARCHAR, description VARCHAR
);

CREATE JOB kmeans_fit AS 'kmeans.jobs.fit_model';

-- Fits k-means to numeric columns, or to one list column.
-- Example: FROM kmeans_fit('customers', ['age', 'spend'], k := 3)
CREATE MACRO kmeans_fit(
    source REPEATABLE_SOURCE, columns := NULL, k := NULL, scale := 'auto', seed := 0, column_weights := NULL,
    missing := 'use', weight_column := NULL, min_k := NULL, max_k := NULL, metric := 'euclidean'
) AS TABLE
SELECT unnest(_dc_get_kmeans_model(_dc_token), max_depth := 2)
FROM _dc_fit(
    _dc_caller, 'kmeans_fit',
    CASE WHEN columns IS NOT NULL THEN (columns, weight_column) END,
    {
        'columns': columns, 'k': k, 'scale': scale, 'seed': seed, 'column_weights': column_weights, 'missing': missing,
        'weight_column': weight_column, 'min_k': min_k, 'max_k': max_k, 'metric': metric,
        'is_summarized': _dc_caller = 'kmeans_fit'
    }
);

-- Labels each row by k-means.
-- Example: FROM kmeans_cluster('customers', ['age', 'spend'], k := 3)
CREATE MACRO kmeans_cluster AS LABELS OF kmeans_fit;
