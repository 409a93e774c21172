-- A mixture model for tables of numbers and categories.

CREATE MODEL mixture AS 'categorical.jobs.mixed_model.MixedModel';

CREATE FUNCTION _dc_get_mixed_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, description VARCHAR, center DOUBLE[], weight DOUBLE,
    shares STRUCT(key VARCHAR, value STRUCT(key VARCHAR, value DOUBLE)[])[],
    means DOUBLE[], variances DOUBLE[], residual_variances DOUBLE[], coefficients DOUBLE[], model VARCHAR,
    statistics VARCHAR
);

CREATE JOB mixture_fit AS 'categorical.jobs.mixed_fit.fit_mixed_model';

-- Fits clusters to any table: numbers, text, booleans, dates and NULLs together.
-- Example: SELECT cluster, n, description FROM mixture_fit('customers', k := 3)
CREATE MACRO mixture_fit(source REPEATABLE_SOURCE, columns := NULL, k := NULL, scale := 'auto', seed := 0, min_k := NULL, max_k := NULL, column_weights := NULL, weight_column := NULL) AS TABLE
SELECT * REPLACE (
    map_from_entries([{'key': _dc_entry.key, 'value': map_from_entries(_dc_entry.value)} FOR _dc_entry IN shares]) AS shares
) FROM (
    SELECT unnest(_dc_get_mixed_model(_dc_token), max_depth := 2)
    FROM _dc_fit(_dc_caller, 'mixture_fit', CASE WHEN columns IS NOT NULL THEN (columns, weight_column) END, {
        'columns': columns, 'k': k, 'scale': scale, 'seed': seed, 'min_k': min_k, 'max_k': max_k,
        'column_weights': column_weights, 'weight_column': weight_column, 'is_summarized': _dc_caller = 'mixture_fit'
    })
);

-- Labels each row of any table with its most likely cluster.
-- Example: FROM mixture_cluster('customers', k := 3)
CREATE MACRO mixture_cluster AS LABELS OF mixture_fit;
