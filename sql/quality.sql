-- Scores of a labelling that need no true labels.

CREATE FUNCTION _dc_get_quality_scores RETURNS TABLE (silhouette DOUBLE, davies_bouldin DOUBLE, ssq DOUBLE);

CREATE JOB cluster_quality AS 'scoring.jobs.compute_quality';

-- Returns the silhouette, Davies-Bouldin index and SSQ of a labelled table, on the scale that a fit would use.
-- Example: WITH labelled AS (FROM kmeans_cluster('customers', ['age', 'spend'], k := 3))
-- FROM cluster_quality('labelled', ['age', 'spend'])
CREATE MACRO cluster_quality(
    labelled REPEATABLE_SOURCE, columns := NULL, cluster_column := 'cluster', scale := 'auto', seed := 0,
    column_weights := NULL
) AS TABLE
SELECT unnest(_dc_get_quality_scores(_dc_token), max_depth := 2)
FROM _dc_fit(
    _dc_caller, 'cluster_quality',
    CASE WHEN columns IS NOT NULL THEN (columns, cluster_column) END,
    {
        'columns': columns, 'cluster_column': cluster_column, 'scale': scale, 'seed': seed,
        'column_weights': column_weights, 'missing': 'use'
    }
);
