-- Queries on CluStream's snapshots.

-- What a fit must know of the session's time zone.
CREATE MACRO _dc_describe_time_zone() AS current_setting('TimeZone');

-- A time argument in each form that the job may need. Casts go through VARCHAR or VARIANT, which bind under
-- disable_timestamptz_casts. The job converts between instants and local times, since those casts depend on Calendar.
CREATE MACRO _dc_describe_time(_dc_value) AS {
    'text': _dc_value::VARCHAR,
    'timestamp': epoch_us(try_cast(_dc_value::VARCHAR AS TIMESTAMP)),
    'instant': CASE WHEN typeof(_dc_value) IN ('TIMESTAMP WITH TIME ZONE', 'TIMESTAMPTZ_NS')
                    THEN epoch_us(try_cast(_dc_value::VARIANT AS TIMESTAMPTZ)) END,
    'interval': try_cast(_dc_value::VARCHAR AS INTERVAL),
    'zone': _dc_describe_time_zone()
};

CREATE FUNCTION _dc_get_window_extent RETURNS STRUCT(window_start VARCHAR, window_end VARCHAR);

-- Runs a job on the periods in its windows. Also returns _dc_typed_null, a NULL of the time type.
-- The CASE prevents a range join, which would sort the whole table.
CREATE MACRO _dc_query_periods(_dc_caller, _dc_job, _dc_arguments) AS TABLE
WITH _dc_request AS MATERIALIZED (
    SELECT _dc_token, _dc_cast_period_time(_dc_caller, _dc_window.window_start, _dc_typed_null) AS _dc_window_start,
           _dc_cast_period_time(_dc_caller, _dc_window.window_end, _dc_typed_null) AS _dc_window_end
    FROM (
        SELECT _dc_token, _dc_get_window_extent(_dc_token, true) AS _dc_window, _dc_get_period_null(_dc_caller) AS _dc_typed_null
        FROM _dc_start(_dc_caller, _dc_job, (
            SELECT struct_insert(_dc_arguments, metadata := _dc_aggregate_snapshot_metadata(model, ledger))
            FROM _dc_read_snapshots(_dc_caller)
        ))
    )
)
SELECT _dc_token, _dc_get_period_null(_dc_caller) AS _dc_typed_null FROM _dc_send('_dc_request', (
    SELECT _dc_aggregate_snapshot_rows() FROM _dc_read_snapshots(_dc_caller), _dc_request
    WHERE CASE WHEN period_start >= _dc_window_start THEN period_start < _dc_window_end END
));

CREATE FUNCTION _dc_get_micro_cluster_rows RETURNS TABLE (
    micro_id BIGINT, n BIGINT, center DOUBLE[], scatter DOUBLE[], time_mean DOUBLE, time_scatter DOUBLE,
    window_start VARCHAR, window_end VARCHAR
);

CREATE JOB clustream_micro AS 'streams.jobs.horizons.query_micro_clusters';

-- The micro-clusters of the rows with window_start <= time < window_end, the stored window nearest to the horizon
-- that ends at as_of. Without a horizon, those of all rows.
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')) FROM clustream_micro('s', INTERVAL 1 DAY)
CREATE MACRO clustream_micro(snapshots MODEL, horizon := NULL, as_of := NULL, tolerance := NULL) AS TABLE
SELECT micro_id, n, center, scatter, time_mean, time_scatter, cast_to_type(COLUMNS('(?i)^window_'), _dc_typed_null)
FROM (
    SELECT unnest(_dc_get_micro_cluster_rows(_dc_token), max_depth := 2), _dc_typed_null
    FROM _dc_query_periods(_dc_caller, 'clustream_micro', {
        'horizon': _dc_encode_duration(horizon), 'as_of': _dc_describe_time(as_of), 'tolerance': tolerance
    })
);

CREATE FUNCTION _dc_get_horizon_rows RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], radius DOUBLE, window_start VARCHAR, window_end VARCHAR, model VARCHAR,
    statistics VARCHAR, description VARCHAR
);

CREATE JOB clustream_horizon AS 'streams.jobs.horizons.cluster_horizon';

-- The clusters of the rows in a horizon, as a model for cluster_predict. It is an error if an end of the nearest stored
-- window is further from the requested one than tolerance, a fraction of the horizon (by default 0.25).
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')) FROM clustream_horizon('s', INTERVAL 1 DAY, k := 3)
CREATE MACRO clustream_horizon(
    snapshots MODEL, horizon := NULL, k := NULL, as_of := NULL, tolerance := NULL, seed := 0, min_k := NULL, max_k := NULL,
    missing := NULL
) AS TABLE
SELECT cluster, n, center, radius, cast_to_type(COLUMNS('(?i)^window_'), _dc_typed_null), model, statistics, description
FROM (
    SELECT unnest(_dc_get_horizon_rows(_dc_token), max_depth := 2), _dc_typed_null
    FROM _dc_query_periods(_dc_caller, 'clustream_horizon', {
        'horizon': _dc_encode_duration(horizon), 'k': k, 'as_of': _dc_describe_time(as_of), 'tolerance': tolerance, 'seed': seed,
        'min_k': min_k, 'max_k': max_k, 'missing': missing
    })
);

CREATE FUNCTION _dc_get_evolution_rows RETURNS TABLE (
    change VARCHAR, cluster INTEGER, n BIGINT, center DOUBLE[], radius DOUBLE,
    before_start VARCHAR, before_end VARCHAR, after_start VARCHAR, after_end VARCHAR,
    n_before BIGINT, share DOUBLE, share_before DOUBLE, center_before DOUBLE[], shift DOUBLE
);

CREATE JOB clustream_evolution AS 'streams.jobs.horizons.compare_horizons';

-- The clusters that were added, deleted and retained between the horizons that end at before and at after, at most k of
-- each. By default it compares the latest horizon with the one just before it. share is a cluster's fraction of its
-- window's rows, and shift is the distance from center_before to center, in radii of the earlier cluster.
-- Example: WITH s AS (FROM clustream_fit('events', 'ts')) FROM clustream_evolution('s', horizon := INTERVAL 7 DAY)
CREATE MACRO clustream_evolution(
    snapshots MODEL, before := NULL, after := NULL, horizon := NULL, k := NULL, tolerance := NULL, seed := 0,
    min_k := NULL, max_k := NULL
) AS TABLE
SELECT change, cluster, n, center, radius, cast_to_type(COLUMNS('(?i)_(start|end)$'), _dc_typed_null),
       n_before, share, share_before, center_before, shift
FROM (
    SELECT unnest(_dc_get_evolution_rows(_dc_token), max_depth := 2), _dc_typed_null
    FROM _dc_query_periods(_dc_caller, 'clustream_evolution', {
        'before': _dc_describe_time(before), 'after': _dc_describe_time(after), 'horizon': _dc_encode_duration(horizon), 'k': k,
        'tolerance': tolerance, 'seed': seed, 'min_k': min_k, 'max_k': max_k
    })
);
