-- Locates shapelets and anomalies in series.

-- A struct to unnest: _dc_fields, or else only an internal column.
CREATE MACRO _dc_keep_fields_if(_dc_condition, _dc_fields) AS
_dc_choose_at_bind_time(_dc_condition, _dc_fields, {'_dc_omitted': true});

CREATE MACRO _dc_get_number_pattern() AS 'U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL\([0-9, ]+\)';

-- Whether start_time and step have types that to_series gives them.
CREATE MACRO _dc_is_time_axis(_dc_axis) AS regexp_full_match(
    typeof(_dc_axis.start_time) || ';' || typeof(_dc_axis.step),
    '(DATE|TIMESTAMP[A-Z_ ]*);INTERVAL|(' || _dc_get_number_pattern() || ');(' || _dc_get_number_pattern() || ')'
);

-- The time of a one-based index, or NULL if it overflows.
CREATE MACRO _dc_compute_time(_dc_axis, _dc_index) AS try(
    _dc_choose_at_bind_time(_dc_is_time_axis(_dc_axis), _dc_axis.start_time, 0)
    + _dc_choose_at_bind_time(_dc_is_time_axis(_dc_axis), _dc_axis.step, 0) * (_dc_index - 1)
);

-- Adds the struct _dc_axis. The filler stands in for a column that the table lacks.
CREATE MACRO _dc_add_time_axis(_dc_table) AS TABLE
SELECT *, {'start_time': struct_extract_at(_dc_starts, 1), 'step': struct_extract_at(_dc_steps, 1)} AS _dc_axis FROM (
    SELECT *, struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named(_dc_column, ['start_time', '_dc_filler']))) AS _dc_starts,
           struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named(_dc_column, ['step', '_dc_filler']))) AS _dc_steps
    FROM (SELECT *, true AS "_dc_filler" FROM query_table(_dc_table))
);

CREATE FUNCTION _dc_find_matches RETURNS STRUCT(
    "rank" INTEGER, "start" BIGINT, "length" BIGINT, "distance" DOUBLE, "is_match" BOOLEAN
)[];

CREATE JOB ushapelet_matches AS 'ushapelets.jobs.matches.create_match_mapper';

-- The nearest window to each shapelet in each series, and whether it is within the shapelet's threshold. The shapelets
-- are a search result, or a model's rules. The result has the source's columns without the series.
-- Example: WITH s AS (FROM rls_ushapelets('trace', r := 100)) FROM ushapelet_matches('trace', 's') WHERE is_match
CREATE MACRO ushapelet_matches(source SOURCE, shapelets MODEL, series := NULL) AS TABLE
WITH _dc_matched AS NOT MATERIALIZED (
    FROM _dc_map(_dc_caller, 'ushapelet_matches', _dc_find_matches(_dc_token, _dc_to_arrow_types(_dc_source)), (
        -- Any other table, however large, passes only its column names.
        SELECT list(_dc_to_arrow_types(_dc_model_row)) FROM _dc_model _dc_model_row WHERE (
            SELECT bool_or(_dc_is_named(column_name, ['model', 'shapelet'])) FROM (DESCRIBE _dc_model)
        )
    ), {'series': series})
)
SELECT COLUMNS(lambda _dc_column: NOT _dc_is_internal(_dc_column)) FROM (
    SELECT *, unnest(_dc_match),
           unnest(_dc_keep_fields_if(_dc_is_time_axis(_dc_axis), {'match_time': _dc_compute_time(_dc_axis, _dc_match."start")}))
    FROM (
        SELECT *, unnest(_dc_added) AS _dc_match FROM (
            -- The shapelets' channels are unknown at bind time, so without series every list of numbers is omitted.
            SELECT unnest(_dc_keep_fields_if(
                series IS NOT NULL OR NOT regexp_full_match(typeof(COLUMNS(*)), '(BOOLEAN|' || _dc_get_number_pattern() || ')\[[0-9]*\]'),
                struct_pack(COLUMNS(*))
            ))
            FROM (SELECT COLUMNS(lambda _dc_column: _dc_is_named(_dc_column, series) IS NOT TRUE) FROM _dc_add_time_axis('_dc_matched'))
        )
    )
);

CREATE FUNCTION _dc_find_anomalies RETURNS STRUCT(
    "anomaly_start" BIGINT, "anomaly_length" BIGINT, "anomaly_score" DOUBLE, "anomaly_channel" VARCHAR
);

CREATE JOB ushapelet_anomalies AS 'ushapelets.jobs.anomalies.create_anomaly_mapper';

-- Adds each series' least usual window, and the fraction of the model's series whose own such window is more usual.
-- Example: WITH m AS (FROM ushapelet_fit('trace', k := 4))
-- SELECT id, anomaly_start, anomaly_length FROM ushapelet_anomalies('trace', 'm') WHERE anomaly_score > 0.98
CREATE MACRO ushapelet_anomalies(source SOURCE, model MODEL) AS TABLE
WITH _dc_scored AS NOT MATERIALIZED (
    FROM _dc_map(
        _dc_caller, 'ushapelet_anomalies', _dc_find_anomalies(_dc_token, _dc_to_arrow_types(_dc_source)),
        (FROM _dc_collect_model(_dc_caller))
    )
)
SELECT COLUMNS(lambda _dc_column: NOT _dc_is_internal(_dc_column)) FROM (
    SELECT *, unnest(_dc_added), unnest(_dc_keep_fields_if(
        _dc_is_time_axis(_dc_axis), {'anomaly_time': _dc_compute_time(_dc_axis, _dc_added."anomaly_start")}
    ))
    FROM _dc_add_time_axis('_dc_scored')
);
