-- Streams: CluStream's snapshots and horizons, and STREAM.

CREATE MODEL clustream_horizon AS 'models.centers.CenterModel';

CREATE MODEL stream AS 'models.centers.CenterModel';

-- Only the job knows whether times are numbers or timestamps, so a duration is passed in every form.
CREATE MACRO _dc_encode_duration(_dc_value) AS
{'text': _dc_value::VARCHAR, 'interval': try_cast(_dc_value::VARCHAR AS INTERVAL)};

CREATE FUNCTION _dc_compute_sort_key RETURNS STRUCT(time BIGINT, hash UBIGINT);

-- A pass over the rows, sorted by the keys that the job's row mapper computes.
-- The running count is a streaming window, which keeps the sorted rows on one thread.
CREATE MACRO _dc_run_ordered_pass(_dc_previous, _dc_table) AS TABLE
WITH _dc_ready AS MATERIALIZED (FROM _dc_send(_dc_previous, true))
FROM _dc_await_step(_dc_finish_scan((SELECT _dc_token FROM _dc_ready), (
    SELECT count(error(_dc_feed_rows(_dc_token, _dc_row))) FROM (
        SELECT _dc_token, _dc_row, count(*) OVER (ROWS UNBOUNDED PRECEDING) AS _dc_row_number
        FROM (FROM query_table(_dc_table), _dc_ready WHERE _dc_is_scanning ORDER BY _dc_compute_sort_key(_dc_token, _dc_row) ASC NULLS LAST)
    ) WHERE _dc_row_number > 0
)));

-- Reads a stream's batch: the passes for its roles, statistics and scale, and then the ordered pass.
CREATE MACRO _dc_read_batch(_dc_caller, _dc_job, _dc_arguments, _dc_payload := NULL) AS TABLE
WITH _dc_rows AS NOT MATERIALIZED (FROM _dc_select_columns('_dc_source', NULL)),
_dc_scanned AS MATERIALIZED (FROM _dc_run_scans(_dc_caller, _dc_job, '_dc_rows', _dc_add_memory_limit(_dc_arguments), _dc_payload))
FROM _dc_run_ordered_pass('_dc_scanned', '_dc_rows');

-- _dc_model with NULL for any column of a snapshot table that it lacks, so that the job reports the error.
CREATE MACRO _dc_read_snapshots(_dc_caller) AS TABLE
FROM _dc_model UNION ALL BY NAME
SELECT NULL AS period_start, NULL AS period_end, NULL AS micro_id, NULL AS n, NULL AS center, NULL AS scatter,
       NULL AS time_mean, NULL AS time_scatter, NULL AS ledger, NULL AS state, NULL AS model
WHERE false;

-- An aggregate: the header, ledger and row counts of a snapshot table, which a job verifies before it reads a period.
-- Headers are compared as bytes, which have no collation.
CREATE MACRO _dc_aggregate_snapshot_metadata(_dc_text, _dc_ledger) AS {
    'models': [decode(min(encode(_dc_text::VARCHAR))), decode(max(encode(_dc_text::VARCHAR)))],
    'row_count': count(*), 'model_count': count(_dc_text),
    'ledger': any_value(_dc_ledger::VARCHAR), 'ledger_count': count(_dc_ledger)
};

CREATE MACRO _dc_aggregate_snapshot_rows() AS
list(struct_pack(period_start, period_end, micro_id, n, center, scatter, time_mean, time_scatter));

-- A NULL of a subquery's type, or of VARCHAR if it has none. It is a constant, which adds nothing to the plan.
CREATE MACRO _dc_to_typed_null(_dc_value) AS cast_to_type(NULL, replace_type(_dc_value, NULL, NULL::VARCHAR));

CREATE MACRO _dc_get_period_null(_dc_caller) AS _dc_to_typed_null((SELECT period_start FROM _dc_read_snapshots(_dc_caller)));

-- If _dc_source has no such column, the job reports it.
CREATE MACRO _dc_get_column_null(_dc_caller, _dc_column_name) AS _dc_to_typed_null((
    SELECT #1 FROM (
        SELECT COLUMNS(lambda _dc_column: _dc_column = '_dc_filler' OR _dc_is_named(_dc_column, _dc_column_name))
        FROM (SELECT *, '' AS _dc_filler FROM _dc_source)
    )
));

CREATE FUNCTION _dc_get_snapshot_rows RETURNS TABLE (
    period_start VARCHAR, period_end VARCHAR, micro_id BIGINT, n BIGINT, center DOUBLE[], scatter DOUBLE[],
    time_mean DOUBLE, time_scatter DOUBLE, ledger VARCHAR, state BLOB, model VARCHAR
);

-- Casts a period boundary, which jobs return as text, to the type of _dc_typed_null.
CREATE MACRO _dc_cast_period_time(_dc_name, _dc_text, _dc_typed_null) AS
coalesce(try(cast_to_type(_dc_text, _dc_typed_null)), error(format(
    '{}: the time column''s type, {}, cannot hold the time {}; fit with that column cast to a wider type',
    _dc_name, typeof(_dc_typed_null), _dc_text
)));

-- The snapshot table that the job in _dc_final_step returned, with times of the type of _dc_time_value.
CREATE MACRO _dc_build_snapshot_table(_dc_name, _dc_final_step, _dc_time_value) AS TABLE
SELECT * EXCLUDE (_dc_header, _dc_typed_null) REPLACE (
    _dc_cast_period_time(_dc_name, period_start, _dc_typed_null) AS period_start,
    _dc_cast_period_time(_dc_name, period_end, _dc_typed_null) AS period_end,
    _dc_header AS model
)
FROM (
    SELECT unnest(_dc_result_rows, max_depth := 2), _dc_result_rows[1].model AS _dc_header, _dc_typed_null
    FROM (
        SELECT _dc_get_snapshot_rows(_dc_token) AS _dc_result_rows, _dc_time_value AS _dc_typed_null
        FROM query_table(_dc_final_step)
    )
);

CREATE JOB clustream_fit AS 'streams.jobs.ingest.fit_snapshots';

-- Summarizes a stream by CluStream as a table of snapshots: at most q micro-clusters for each period, with periods
-- that grow longer as they grow older. Within the duration keep, every tick stays a separate period.
-- Example: SELECT period_start, period_end, micro_id, n, center FROM clustream_fit('events', 'ts', tick := INTERVAL 1 HOUR)
CREATE MACRO clustream_fit(
    source REPEATABLE_SOURCE, time_column, columns := NULL, tick := NULL, q := 100, alpha := 2, l := 4, keep := NULL,
    frame := 'pyramidal', scale := 'auto', seed := 0, column_weights := NULL, missing := 'use', weight_column := NULL
) AS TABLE
WITH _dc_fitted AS MATERIALIZED (
    FROM _dc_read_batch(
        _dc_caller, 'clustream_fit',
        {
            'time_column': time_column, 'columns': columns, 'tick': _dc_encode_duration(tick), 'q': q, 'alpha': alpha, 'l': l,
            'keep': _dc_encode_duration(keep), 'frame': frame, 'scale': scale, 'seed': seed, 'zone': _dc_describe_time_zone(),
            'column_weights': column_weights, 'missing': missing, 'weight_column': weight_column
        }
    )
)
FROM _dc_build_snapshot_table(_dc_caller, '_dc_fitted', _dc_get_column_null(_dc_caller, time_column));

CREATE JOB clustream_update AS 'streams.jobs.ingest.update_snapshots';

-- The snapshots after another batch of rows. Late rows are added to the period of their time. Rows already counted are an
-- error, unless late is 'deduplicate' (count the others), 'skip' (count only newer rows), 'absorb' (count every row) or
-- 'replace' (the batch replaces the periods that it spans).
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')) SELECT sum(n) FROM clustream_update('new_events', 's')
CREATE MACRO clustream_update(source REPEATABLE_SOURCE, snapshots MODEL, late := 'auto') AS TABLE
WITH _dc_updated AS MATERIALIZED (
    FROM _dc_read_batch(
        _dc_caller, 'clustream_update',
        (
            SELECT {'late': late, 'metadata': _dc_aggregate_snapshot_metadata(model, ledger), 'state': any_value(state)}
            FROM _dc_read_snapshots(_dc_caller)
        ),
        (SELECT _dc_aggregate_snapshot_rows() FROM _dc_read_snapshots(_dc_caller))
    )
)
FROM _dc_build_snapshot_table(_dc_caller, '_dc_updated', _dc_get_period_null(_dc_caller));

CREATE JOB clustream_part AS 'streams.jobs.ingest.fit_part';

-- The snapshots of the source alone, with the settings, scale and ticks of other snapshots, for clustream_merge.
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')) SELECT sum(n) FROM clustream_part('new_events', 's')
CREATE MACRO clustream_part(source REPEATABLE_SOURCE, snapshots MODEL) AS TABLE
WITH _dc_fitted AS MATERIALIZED (
    FROM _dc_read_batch(
        _dc_caller, 'clustream_part',
        (SELECT {'metadata': _dc_aggregate_snapshot_metadata(model, ledger)} FROM _dc_read_snapshots(_dc_caller)), NULL
    )
)
FROM _dc_build_snapshot_table(_dc_caller, '_dc_fitted', _dc_get_period_null(_dc_caller));

CREATE JOB clustream_merge AS 'streams.jobs.ingest.merge_parts';

-- Merges snapshot tables that are combined with UNION ALL and have counted different rows. A row in two parts is an
-- error, unless repeats is 'absorb'.
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')), parts AS (FROM s UNION ALL FROM clustream_part('new_events', 's'))
-- SELECT sum(n) FROM clustream_merge('parts')
CREATE MACRO clustream_merge(parts MODEL, repeats := 'auto') AS TABLE
WITH _dc_merged AS MATERIALIZED (
    FROM _dc_start(_dc_caller, 'clustream_merge', {'repeats': repeats}, _dc_payload := (
        SELECT list(_dc_part) FROM (
            SELECT {
                'metadata': _dc_aggregate_snapshot_metadata(model, ledger), 'state': any_value(state),
                'rows': _dc_aggregate_snapshot_rows()
            } AS _dc_part
            FROM _dc_read_snapshots(_dc_caller) GROUP BY encode(model::VARCHAR)
        )
    ))
)
FROM _dc_build_snapshot_table(_dc_caller, '_dc_merged', _dc_get_period_null(_dc_caller));

CREATE FUNCTION _dc_add_cluster_features
RETURNS STRUCT(n BIGINT, center DOUBLE[], scatter DOUBLE[], time_mean DOUBLE, time_scatter DOUBLE)
AS 'streams.jobs.cluster_features.add_features';

CREATE FUNCTION _dc_subtract_cluster_features
RETURNS STRUCT(n BIGINT, center DOUBLE[], scatter DOUBLE[], time_mean DOUBLE, time_scatter DOUBLE)
AS 'streams.jobs.cluster_features.subtract_features';

-- The sum of two cluster features: rows of snapshots, or any structs with n, center and scatter (squared deviations).
-- Example: SELECT cf_add({n: 2, center: [1], scatter: [2]}, {n: 1, center: [4], scatter: [0]})
CREATE MACRO cf_add(a, b) AS _dc_add_cluster_features(a, b);

-- The cluster feature of the rows of a that are not in its subset b.
-- Example: SELECT cf_subtract({n: 3, center: [2], scatter: [8]}, {n: 1, center: [4], scatter: [0]})
CREATE MACRO cf_subtract(a, b) AS _dc_subtract_cluster_features(a, b);

CREATE FUNCTION _dc_get_stream_model_rows RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], retained DOUBLE[][], state BLOB, model VARCHAR, statistics VARCHAR,
    description VARCHAR
);

CREATE JOB stream_fit AS 'streams.jobs.stream.fit_model';

-- Fits k centers to all the rows of a stream by STREAM with LSEARCH. objective is 'ssq', for means, or 'median', for
-- centers that are rows and minimize the sum of distances.
-- Example: SELECT cluster, n, center FROM stream_fit('events', ['latency', 'kilobytes'], k := 3)
CREATE MACRO stream_fit(
    source REPEATABLE_SOURCE, columns := NULL, k := NULL, objective := 'ssq', scale := 'auto', seed := 0,
    min_k := NULL, max_k := NULL, column_weights := NULL, missing := 'use', weight_column := NULL
) AS TABLE
SELECT unnest(_dc_get_stream_model_rows(_dc_token), max_depth := 2)
FROM _dc_read_batch(_dc_caller, 'stream_fit', {
    'columns': columns, 'k': k, 'objective': objective, 'scale': scale, 'seed': seed,
    'min_k': min_k, 'max_k': max_k, 'column_weights': column_weights, 'missing': missing, 'weight_column': weight_column,
    'is_summarized': _dc_caller = 'stream_fit'
});

CREATE JOB stream_update AS 'streams.jobs.stream.update_model';

-- The STREAM model after another batch of rows. Rows already counted are an error, unless repeats is 'skip' (count the
-- others) or 'absorb' (count every row).
-- Example: WITH m AS (FROM stream_fit('events', k := 3)) SELECT cluster, n, center FROM stream_update('new_events', 'm')
CREATE MACRO stream_update(source REPEATABLE_SOURCE, model MODEL, repeats := 'auto') AS TABLE
SELECT unnest(_dc_get_stream_model_rows(_dc_token), max_depth := 2)
FROM _dc_read_batch(
    _dc_caller, 'stream_update', {'repeats': repeats}, (FROM _dc_collect_model(_dc_caller))
);

-- Labels each row by STREAM.
-- Example: FROM stream_cluster('events', ['latency', 'kilobytes'], k := 3)
CREATE MACRO stream_cluster AS LABELS OF stream_fit;
