-- Builds series from long-format tables and from the UCR archive's files.

CREATE JOB to_series AS 'ushapelets.jobs.to_series.create_resampling_mapper';

-- An id's series. One of the fields from naive to number holds the start time, as the time column's type decides.
CREATE FUNCTION _dc_resample_readings RETURNS STRUCT(
    channels DOUBLE[][], naive TIMESTAMP, naive_ns TIMESTAMP_NS, zoned TIMESTAMPTZ, zoned_ns TIMESTAMPTZ_NS, number VARCHAR,
    step_months INTEGER, step_days INTEGER, step_microseconds BIGINT, step_number DOUBLE
)[];

-- typeof is a constant, so a condition on types chooses between two values of different types at bind time.
CREATE MACRO _dc_choose_at_bind_time(_dc_condition, _dc_then, _dc_otherwise) AS
struct_extract({'then': _dc_then, 'otherwise': _dc_otherwise}, if(_dc_condition, 'then', 'otherwise'));

-- Whether a column is one of _dc_names, or the filler that keeps a selection from being empty.
CREATE MACRO _dc_is_named_or_filler(_dc_column, _dc_names) AS _dc_column = '_dc_filler' OR _dc_is_named(_dc_column, _dc_names);

-- The field of _dc_resample_readings for a time type, at bind time.
CREATE MACRO _dc_get_start_field(_dc_time) AS CASE
    WHEN typeof(_dc_time) = 'TIMESTAMP_NS' THEN 'naive_ns'
    WHEN typeof(_dc_time) = 'TIMESTAMP WITH TIME ZONE' THEN 'zoned'
    WHEN typeof(_dc_time) = 'TIMESTAMPTZ_NS' THEN 'zoned_ns'
    WHEN typeof(_dc_time) IN ('DATE', 'TIMESTAMP', 'TIMESTAMP_S', 'TIMESTAMP_MS') THEN 'naive'
    ELSE 'number'
END;

-- Turns rows of id, time and value into one regular series for each id, or with split for each id and period. The
-- readings in one step are aggregated. A missing step is NULL unless fill is a number, 'previous' or 'linear', which
-- max_gap limits. A list of value columns gives one list column each.
-- Example: FROM to_series('readings', id := 'sensor', time_column := 'ts', value_column := 'value', step := INTERVAL 1 HOUR)
CREATE MACRO to_series(
    source SOURCE, id := NULL, time_column := NULL, value_column := NULL, step := NULL, start := NULL, stop := NULL,
    fill := NULL, aggregate := 'mean', split := NULL, max_gap := NULL, date_order := NULL
) AS TABLE
-- DuckDB's CSV reader guesses the order of day and month, and drops nanoseconds. So the job parses a file's times.
-- It also rounds a fraction in a column whose sampled rows were integers, so it samples every row.
WITH _dc_csv_source AS NOT MATERIALIZED (
    FROM read_csv(source, auto_type_candidates := ['BOOLEAN', 'BIGINT', 'DOUBLE'], sample_size := -1)
),
_dc_columns AS MATERIALIZED (
    -- As in _dc_select_columns, a loose test is enough here.
    SELECT COLUMNS(lambda _dc_column: contains(lower(to_json((id, time_column, value_column, '_dc_filler'))), lower(to_json(_dc_column))))
    FROM (SELECT *, true AS "_dc_filler" FROM query_table(
        if(regexp_matches(source, '(?i)\.[ct]sv(\.gz|\.zst)?$') AND NOT _dc_is_base_table(source), '_dc_csv_source', '_dc_source')
    ))
),
_dc_readings AS NOT MATERIALIZED (
    -- A plain key is grouped and joined twice as fast as a struct.
    SELECT *, _dc_choose_at_bind_time(len(_dc_to_name_list(id)) > 1, _dc_id, struct_extract_at(_dc_id, 1)) AS _dc_id_key
    FROM (
        SELECT struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, id))) AS _dc_id,
               if(current_setting('default_collation') = '', NULL, row(UNPACK(
                   _dc_to_binary_key(COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, id)))
               ))) AS _dc_binary_key,
               struct_extract_at(struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, time_column))), 1) AS _dc_time,
               struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, value_column))) AS _dc_values
        FROM _dc_columns
    )
),
_dc_ids AS MATERIALIZED (
    SELECT _dc_id_key, _dc_binary_key, first(_dc_id) AS _dc_id, count(*) AS _dc_reading_count,
           row_number() OVER (ORDER BY _dc_binary_key ASC NULLS LAST, _dc_id_key ASC NULLS LAST) AS _dc_id_number
    FROM _dc_readings GROUP BY _dc_id_key, _dc_binary_key
),
_dc_times AS NOT MATERIALIZED (
    SELECT _dc_to_arrow_types(struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, time_column)))) AS _dc_row
    FROM _dc_columns
),
_dc_rows AS NOT MATERIALIZED (
    SELECT _dc_to_arrow_types(struct_insert(_dc_values, "_dc_id_number" := _dc_id_number, "_dc_time" := _dc_time)) AS _dc_row
    FROM _dc_readings JOIN _dc_ids ON _dc_readings._dc_id_key IS NOT DISTINCT FROM _dc_ids._dc_id_key
    AND (current_setting('default_collation') = '' OR _dc_readings._dc_binary_key IS NOT DISTINCT FROM _dc_ids._dc_binary_key)
),
-- One row of NULLs, with the source's own column types. Each reference to _dc_source would inspect a file again.
_dc_schema AS MATERIALIZED (SELECT _dc_empty.* FROM range(1) LEFT JOIN (FROM _dc_source LIMIT 0) _dc_empty ON true),
_dc_named_channels AS NOT MATERIALIZED (
    SELECT COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, value_column)) FROM (SELECT *, true AS "_dc_filler" FROM _dc_schema)
),
_dc_single_channel AS NOT MATERIALIZED (SELECT true AS "series"),
_dc_step0 AS MATERIALIZED (
    FROM _dc_start(_dc_caller, 'to_series', _dc_add_memory_limit({
        'id': id, 'time_column': time_column, 'value_column': value_column, 'start': start::VARCHAR, 'stop': stop::VARCHAR,
        'step': step, 'step_interval': try_cast(step::VARCHAR AS INTERVAL),
        'split': split, 'split_interval': try_cast(split::VARCHAR AS INTERVAL),
        'max_gap': max_gap, 'max_gap_interval': try_cast(max_gap::VARCHAR AS INTERVAL),
        'fill': fill, 'aggregate': aggregate, 'date_order': date_order,
        'zone': _dc_describe_time_zone(), 'temp_directory': current_setting('temp_directory'),
        'temp_file_encryption': current_setting('temp_file_encryption'),
        'max_temp_directory_size': try(parse_formatted_bytes(current_setting('max_temp_directory_size')))
    }), typeof((SELECT _dc_row FROM _dc_schema _dc_row)), (SELECT count(*) FROM _dc_ids), (
        SELECT [try(cast_to_type(start, _dc_time)), try(cast_to_type(stop, _dc_time))]
        FROM (SELECT (SELECT struct_extract_at(_dc_row, 1) FROM _dc_times LIMIT 0) AS _dc_time)
    ))
),
_dc_step1 AS MATERIALIZED (FROM _dc_scan('_dc_step0', '_dc_times')),
_dc_mapper AS MATERIALIZED (FROM _dc_scan('_dc_step1', '_dc_rows')),
-- list() and a sort of lists cannot spill, so the series are computed in their final order, as they are read.
-- An id takes one row for every 512 readings, and all but its first are NULL, so a chunk has about a million values.
-- The LEFT JOIN keeps the job's argument checks in the plan when there are no ids.
_dc_resampled AS NOT MATERIALIZED (
    SELECT _dc_id, unnest(_dc_resample_readings(_dc_token, if(_dc_padding = 0, _dc_id_number, NULL))) AS _dc_series
    FROM (
        SELECT *, unnest(range(_dc_reading_count // 512 + 1)) AS _dc_padding
        FROM (FROM _dc_mapper LEFT JOIN _dc_ids ON true ORDER BY _dc_id_number ASC NULLS LAST)
    ) WHERE _dc_token > 0
)
SELECT COLUMNS(lambda _dc_column: NOT _dc_is_internal(_dc_column)) FROM (
    SELECT _dc_id.*,
           cast_to_type(struct_extract(_dc_series, _dc_get_start_field(_dc_time)), _dc_time) AS start_time,
           _dc_series.channels[coalesce(list_position(
               list_transform(_dc_to_name_list(value_column), lambda _dc_name: _dc_normalize_name(_dc_name)),
               _dc_normalize_name(alias(COLUMNS(_dc_channels.*)))
           ), 1)],
           _dc_choose_at_bind_time(
               _dc_get_start_field(_dc_time) = 'number', _dc_series.step_number,
               to_months(_dc_series.step_months) + to_days(_dc_series.step_days) + to_microseconds(_dc_series.step_microseconds)
           ) AS step
    FROM _dc_resampled, query_table(if(ends_with(typeof(value_column), ']'), '_dc_named_channels', '_dc_single_channel')) _dc_channels, (
        SELECT _dc_choose_at_bind_time(regexp_matches(typeof(_dc_time), '^(VARCHAR|JSON|VARIANT|ENUM\(.*\))$'), NULL::TIMESTAMP, _dc_time) AS _dc_time
        FROM (
            SELECT struct_extract_at(struct_pack(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, time_column))), 1) AS _dc_time
            FROM (SELECT *, true AS "_dc_filler" FROM _dc_schema)
        )
    )
);

CREATE JOB read_ucr AS 'ushapelets.jobs.read_ucr.create_line_mapper';
CREATE FUNCTION _dc_parse_ucr_line RETURNS STRUCT(label VARCHAR, series DOUBLE[]);

-- Reads the UCR archive's .tsv, .txt, .ts and .arff files, or a list or glob of them. Padding at the end of a series
-- is dropped. A file of several channels needs the number of one.
-- Example: SELECT id, label, len(series) FROM read_ucr('Trace_TRAIN.tsv')
CREATE MACRO read_ucr(path, channel := NULL) AS TABLE
WITH _dc_lines AS MATERIALIZED (
    -- The delimiter and quote are control characters that these formats never contain, so each line is one field.
    -- A line may fill the reader's whole buffer, whose size is the default.
    SELECT row_number() OVER () AS _dc_line_number, encode(filename) AS _dc_file, _dc_line AS _dc_text,
           regexp_extract(_dc_line, '^[\s,;"]*([^\s,;"])', 1) AS _dc_first_character
    FROM read_csv(
        path, columns := {'_dc_line': 'VARCHAR'}, auto_detect := false, header := false, delim := chr(1),
        quote := chr(2), escape := chr(2), strict_mode := false, filename := true, hive_partitioning := false,
        max_line_size := 32000000, buffer_size := 32000000
    )
),
_dc_headers AS MATERIALIZED (
    SELECT _dc_file, list(trim(_dc_text, ' ' || chr(9) || chr(13)) ORDER BY _dc_line_number ASC) AS _dc_header_lines,
           min(_dc_line_number) FILTER (regexp_matches(_dc_text, '(?i)^\s*@data\b')) AS _dc_data_line_number,
           bool_or(regexp_matches(_dc_text, '(?i)^\s*@attribute\b')) AS _dc_is_arff
    FROM _dc_lines WHERE _dc_first_character = '@' AND regexp_matches(_dc_text, '^\s*@') GROUP BY ALL
),
_dc_records AS MATERIALIZED (
    SELECT row_number() OVER (ORDER BY _dc_line_number ASC) AS _dc_id, _dc_file, _dc_text
    FROM _dc_lines LEFT JOIN (SELECT * EXCLUDE (_dc_header_lines) FROM _dc_headers) USING (_dc_file)
    WHERE _dc_line_number > coalesce(_dc_data_line_number, 0)
          AND NOT contains(if(_dc_is_arff, '%', '%#'), _dc_first_character)
),
_dc_mapper AS MATERIALIZED (
    FROM _dc_start(_dc_caller, 'read_ucr', {'channel': channel}, _dc_payload := (
        SELECT list({'file': _dc_file, 'lines': _dc_header_lines}) FROM _dc_headers
    ))
)
SELECT _dc_id AS id,
       -- The .txt files write the label 2 as 2.0000000e+00.
       CASE WHEN contains(_dc_parsed.label, '.') AND try_cast(_dc_parsed.label AS DOUBLE) = try_cast(_dc_parsed.label AS BIGINT)
            THEN _dc_parsed.label::BIGINT::VARCHAR ELSE _dc_parsed.label END AS label,
       _dc_parsed.series AS series
FROM (
    SELECT _dc_id, _dc_parse_ucr_line(_dc_token, {'id': _dc_id, 'file': _dc_file, 'text': _dc_text}) AS _dc_parsed
    FROM (FROM _dc_mapper LEFT JOIN _dc_records ON true ORDER BY _dc_id ASC NULLS LAST) WHERE _dc_token > 0 AND _dc_id IS NOT NULL
);
