-- Functions for any model.

-- Labels each row of a source with a model, which finds its columns by name.
-- Example: WITH m AS (FROM kmeans_fit('customers', ['age', 'spend'], k := 3)) FROM cluster_predict('new_customers', 'm')
CREATE MACRO cluster_predict(source SOURCE, model MODEL) AS TABLE
FROM _dc_label_rows(_dc_caller);

-- Runs a job that only reformats _dc_model. It is too short to need the polling of _dc_query_model, which is slow to plan.
CREATE MACRO _dc_inspect_model(_dc_caller, _dc_job, _dc_arguments := NULL) AS TABLE
SELECT _dc_state.token AS _dc_token FROM (
    SELECT _dc_start_job(
        _dc_build_context(_dc_caller, _dc_job, NULL, -1, false), _dc_arguments, (FROM _dc_collect_model(_dc_caller))
    ) AS _dc_state
) WHERE _dc_raise_on_error(_dc_state);

CREATE FUNCTION _dc_centers RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], features STRUCT("key" VARCHAR, "value" VARCHAR)[]
);

CREATE JOB cluster_centers AS 'models.prediction.get_centers';

-- Each cluster's size and centre, in the source's units. features maps each column to its typical value, as text.
-- Example: WITH m AS (FROM kmeans_fit('customers', ['age', 'spend'], k := 3)) FROM cluster_centers('m')
CREATE MACRO cluster_centers(model MODEL) AS TABLE
SELECT * REPLACE (map_from_entries(features) AS "features")
FROM (SELECT unnest(_dc_centers(_dc_token), max_depth := 2) FROM _dc_inspect_model(_dc_caller, 'cluster_centers'));

CREATE FUNCTION _dc_rules RETURNS TABLE (
    cluster INTEGER, predicate VARCHAR, description VARCHAR, rule_precision DOUBLE, rule_recall DOUBLE
);

CREATE JOB cluster_rules AS 'models.rules.list_rules';

-- A rule for each cluster, as SQL for a WHERE clause and in words, with its precision and recall on the fitted rows.
-- After an update and for a horizon those are estimates. For a model with centers, source names rows to learn and measure
-- the rules on.
-- Example: WITH m AS (FROM ushapelet_fit('trace', k := 4)) FROM cluster_rules('m')
CREATE MACRO cluster_rules(model MODEL, source := NULL) AS TABLE
WITH _dc_source AS MATERIALIZED (FROM query_table(source)),
_dc_learned AS (FROM _dc_fit(_dc_caller, 'cluster_rules', NULL, {'source': source}, (FROM _dc_collect_model(_dc_caller)))),
_dc_stored AS (FROM _dc_inspect_model(_dc_caller, 'cluster_rules', {'source': NULL}))
SELECT unnest(_dc_rules(_dc_token), max_depth := 2)
FROM query_table(CASE WHEN source IS NULL THEN '_dc_stored' ELSE '_dc_learned' END);

CREATE JOB cluster_explain AS 'models.explanation.create_explanation_mapper';
CREATE FUNCTION _dc_find_reasons RETURNS STRUCT(column_name VARCHAR, "value" VARCHAR, typical VARCHAR, contribution DOUBLE)[];

-- Labels each row as cluster_predict does, and adds reasons: the top columns in which it is least typical of its cluster.
-- Example: WITH m AS (FROM kmeans_fit('customers', ['age', 'spend'], k := 3))
-- FROM cluster_explain('new_customers', 'm') ORDER BY outlier_score DESC LIMIT 3
CREATE MACRO cluster_explain(source SOURCE, model MODEL, top := 3) AS TABLE
-- Reasons take far longer than labels. As a second projection, they are found only for the rows that a filter keeps.
SELECT * EXCLUDE (_dc_added), unnest(_dc_added.labels),
       _dc_find_reasons(_dc_added.token, struct_insert(_dc_added.source, "_dc_cluster" := _dc_added.labels.cluster)) AS reasons
FROM _dc_map(
    _dc_caller, 'cluster_explain',
    {'labels': _dc_labels(_dc_token, _dc_to_arrow_types(_dc_source)), 'token': _dc_token, 'source': _dc_to_arrow_types(_dc_source)},
    (FROM _dc_collect_model(_dc_caller)), {'top': top}
);

CREATE JOB cluster_align AS 'models.alignment.align_model';
CREATE FUNCTION _dc_get_alignment RETURNS TABLE ("old" INTEGER, "new" INTEGER, "model" VARCHAR);

-- Returns model, renumbered so that the most rows of source keep the number that previous gives them. A cluster without
-- a match gets a number above all of previous. The two models may be of different algorithms.
-- Example: WITH before AS (FROM kmeans_fit('customers', ['age', 'spend'], k := 3)),
-- refit AS (FROM kmeans_fit('new_customers', ['age', 'spend'], k := 3))
-- SELECT cluster, n, center FROM cluster_align('new_customers', 'refit', 'before')
CREATE MACRO cluster_align(source REPEATABLE_SOURCE, model MODEL, previous) AS TABLE
WITH _dc_current AS MATERIALIZED (FROM _dc_model),
_dc_previous_model AS NOT MATERIALIZED (FROM query_table(previous)),
_dc_alignment AS MATERIALIZED (
    SELECT unnest(_dc_get_alignment(_dc_token)) AS _dc_change
    FROM _dc_fit(_dc_caller, 'cluster_align', NULL, NULL, [{
        'model': (WITH _dc_model AS (FROM _dc_current) FROM _dc_collect_model(_dc_caller)),
        'previous': (WITH _dc_model AS (FROM _dc_previous_model) FROM _dc_collect_model(_dc_caller))
    }])
)
-- The union and the outer join let the job, not the binder, report a table that is not a model.
SELECT _dc_rows.* REPLACE (_dc_change."new" AS "cluster", _dc_change."model" AS "model")
FROM (FROM _dc_current UNION ALL BY NAME SELECT NULL AS "cluster", NULL AS "model" WHERE false) _dc_rows
RIGHT JOIN _dc_alignment ON try_cast(_dc_rows."cluster" AS INTEGER) = _dc_change."old"
ORDER BY _dc_change."new" ASC NULLS LAST;

CREATE JOB cluster_columns AS 'models.columns.list_columns';
CREATE FUNCTION _dc_get_columns RETURNS TABLE (
    column_name VARCHAR, role VARCHAR, transform VARCHAR, weight DOUBLE, missing_count BIGINT, reason VARCHAR
);

-- What a fit decided for each source column, and why: its role, transform and weight.
-- Example: WITH m AS (FROM kmeans_fit('customers')) FROM cluster_columns('m')
CREATE MACRO cluster_columns(model MODEL) AS TABLE
SELECT unnest(_dc_get_columns(_dc_token), max_depth := 2) FROM _dc_inspect_model(_dc_caller, 'cluster_columns');

CREATE JOB cluster_k_scores AS 'models.columns.list_k_scores';
CREATE FUNCTION _dc_get_k_scores RETURNS TABLE (k INTEGER, score DOUBLE, is_selected BOOLEAN);

-- The score of each k that a fit tried; higher is better.
-- Example: WITH m AS (FROM kmeans_fit('customers')) FROM cluster_k_scores('m')
CREATE MACRO cluster_k_scores(model MODEL) AS TABLE
SELECT unnest(_dc_get_k_scores(_dc_token), max_depth := 2) FROM _dc_inspect_model(_dc_caller, 'cluster_k_scores');

CREATE FUNCTION _dc_functions RETURNS TABLE (
    name VARCHAR, family VARCHAR, arguments VARCHAR, description VARCHAR, example VARCHAR
);

CREATE JOB duckclust_functions AS 'udf.reference.list_functions';

-- Lists every function with its arguments, a description and an example.
-- Example: SELECT name, arguments FROM duckclust_functions()
CREATE MACRO duckclust_functions() AS TABLE
SELECT unnest(_dc_functions(_dc_token), max_depth := 2) FROM _dc_start(_dc_caller, 'duckclust_functions');
