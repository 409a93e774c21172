-- A model as plain SQL.

CREATE JOB cluster_sql AS 'models.export.job.export_model';
CREATE FUNCTION _dc_get_expression RETURNS TABLE (expression VARCHAR);

-- A scalar SQL expression over the source's columns that gives cluster_predict's cluster, and needs no duckclust.
-- Example: WITH m AS (FROM kmeans_fit('customers', ['age', 'spend'], k := 3)) FROM cluster_sql('m', dialect := 'postgres')
CREATE MACRO cluster_sql(model MODEL, dialect := 'duckdb') AS TABLE
SELECT unnest(_dc_get_expression(_dc_token), max_depth := 2)
FROM _dc_query_model(_dc_caller, 'cluster_sql', {'dialect': dialect});
