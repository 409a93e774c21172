-- cluster_profile: per-cluster column statistics, compared with those of the whole table.

CREATE FUNCTION _dc_profile_columns RETURNS TABLE (attr VARCHAR);

CREATE MACRO _dc_has_numeric_type(_dc_value) AS
regexp_matches(typeof(_dc_value), '^(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL\([\d, ]+\))(\[\d*\])?$');

-- Converts a value to a struct in which its type selects one field: number, text, numbers or texts.
CREATE MACRO _dc_to_profile_cell(_dc_value, _dc_include_lists) AS {
    'number': if(_dc_has_numeric_type(_dc_value) AND NOT suffix(typeof(_dc_value), ']'), try_cast(_dc_value AS DOUBLE), NULL),
    'text': if(_dc_has_numeric_type(_dc_value) OR regexp_matches(typeof(_dc_value), '^(STRUCT|MAP)|\]$'), NULL, _dc_value::VARCHAR),
    'numbers': if(
        _dc_include_lists AND suffix(typeof(_dc_value), ']') AND _dc_has_numeric_type(_dc_value), try_cast(_dc_value AS DOUBLE[]), NULL
    ),
    'texts': if(
        _dc_include_lists AND suffix(typeof(_dc_value), ']') AND NOT _dc_has_numeric_type(_dc_value),
        list_distinct(try_cast(_dc_value AS VARCHAR[])), NULL
    )
};

CREATE MACRO _dc_get_cell_length(_dc_cell) AS coalesce(len(_dc_cell.numbers), len(_dc_cell.texts), 1);

-- Returns entry _dc_index of a cell, or NULL past its end. Entry 1 always exists, so that every row is counted.
CREATE MACRO _dc_get_cell_entry(_dc_cell, _dc_index) AS if(_dc_index = 1 OR _dc_index <= _dc_get_cell_length(_dc_cell), {
    'number': coalesce(_dc_cell.number, _dc_cell.numbers[_dc_index]),
    'text': coalesce(encode(_dc_cell.text), encode(_dc_cell.texts[_dc_index])), 'is_element': _dc_cell.numbers IS NOT NULL
}, NULL);

-- Returns one row per scalar value and per list element. Filtering on _dc_is_validated makes the scan depend on the
-- argument validation, so that it runs first. Names and text are BLOBs, to which no collation applies. UNPIVOT would bind
-- a subquery twice, so its input is a CTE.
CREATE MACRO _dc_unpivot_profile_values(_dc_caller, _dc_column_names, _dc_label_name, _dc_is_validated) AS TABLE
WITH _dc_entries AS NOT MATERIALIZED (
    SELECT _dc_cluster_label, _dc_index, _dc_get_cell_entry(COLUMNS(* EXCLUDE (_dc_cluster_label, _dc_index)), _dc_index) AS "\0" FROM (
        SELECT *, unnest(generate_series(1, greatest(1, UNPACK(_dc_get_cell_length(COLUMNS(* EXCLUDE (_dc_cluster_label))))))) AS _dc_index
        FROM (
            SELECT struct_extract_at(row(*COLUMNS(
                       lambda _dc_column: _dc_column = '_dc_filler' OR _dc_is_named(_dc_column, _dc_label_name)
                   )), 1) AS _dc_cluster_label,
                   _dc_to_profile_cell(COLUMNS(
                       lambda _dc_column: _dc_column = '_dc_filler' OR _dc_column_names IS NULL OR _dc_is_named(_dc_column, _dc_column_names)
                   ), _dc_column_names IS NOT NULL) AS "\0"
            FROM (SELECT *, NULL::INTEGER AS "_dc_filler" FROM _dc_source WHERE _dc_is_validated)
        )
    )
)
SELECT _dc_cluster_label, _dc_to_binary_key(_dc_cluster_label) AS _dc_label_key, encode(_dc_name) AS _dc_attr,
       _dc_index = 1 AS _dc_is_first, _dc_entry.is_element::INTEGER * _dc_index AS _dc_element,
       _dc_entry.text AS _dc_text, if(isfinite(_dc_entry.number), _dc_entry.number, NULL) AS _dc_number
FROM _dc_entries UNPIVOT (_dc_entry FOR _dc_name IN (COLUMNS(* EXCLUDE (_dc_cluster_label, _dc_index))))
WHERE _dc_attr <> '_dc_filler'::BLOB;

CREATE JOB cluster_profile AS 'categorical.jobs.profile.select_profile_columns';

-- For each cluster and column: the mean, or the frequencies of the most over-represented values, and the whole table's.
-- score is their difference, in the whole table's standard deviations.
-- Example: WITH labelled AS (FROM categorical_cluster('orders', k := 3))
-- FROM cluster_profile('labelled', ['channel', 'department', 'payment'])
CREATE MACRO cluster_profile(labelled SOURCE, columns := NULL, cluster_column := 'cluster', top := 3) AS TABLE
WITH _dc_attrs AS MATERIALIZED (
    SELECT encode(unnest(_dc_list).attr) AS _dc_attr, generate_subscripts(_dc_list, 1) AS _dc_column_index
    FROM (
        SELECT _dc_profile_columns(_dc_token) AS _dc_list FROM _dc_start(
            _dc_caller, 'cluster_profile',
            {'columns': columns, 'cluster_column': cluster_column, 'top': top}, _dc_describe_source(_dc_caller)
        )
    )
),
-- Numbers with the same exponent are integer multiples of _dc_unit, so their sum is exact and independent of row order.
_dc_partial_aggregates AS MATERIALIZED (
    SELECT _dc_label_key, _dc_cluster_label, _dc_attr, _dc_element, _dc_text, _dc_unit, count_if(_dc_is_first) AS _dc_row_count,
           count_if(_dc_is_first AND _dc_text IS NOT NULL) + count(_dc_number) AS _dc_non_null_count, count(_dc_text) AS _dc_value_count,
           sum((_dc_number / _dc_unit)::BIGINT)::DOUBLE * _dc_unit AS _dc_sum,
           var_pop(_dc_number / _dc_unit) * _dc_unit * _dc_unit AS _dc_variance
    FROM (
        SELECT *, 2 ** (floor(log2(abs(_dc_number) + 1e-290)) - 54) AS _dc_unit
        FROM _dc_unpivot_profile_values(_dc_caller, columns, cluster_column, (SELECT count(*) > 0 FROM _dc_attrs))
    ) GROUP BY _dc_label_key, _dc_cluster_label, _dc_attr, _dc_element, _dc_text, _dc_unit
),
_dc_table_statistics AS (
    SELECT _dc_attr, _dc_element, _dc_text, sum(sum(_dc_non_null_count)) OVER (PARTITION BY _dc_attr, _dc_element) AS _dc_table_count,
           coalesce(fsum(_dc_sum ORDER BY _dc_sum ASC), sum(_dc_value_count)) / nullif(_dc_table_count, 0) AS _dc_overall
    FROM _dc_partial_aggregates GROUP BY _dc_attr, _dc_element, _dc_text
),
_dc_cluster_statistics AS (
    SELECT _dc_label_key, _dc_cluster_label, _dc_attr, _dc_element, _dc_text, _dc_overall, sum(_dc_non_null_count + _dc_value_count) AS _dc_observation_count,
           sum(sum(_dc_row_count)) OVER (PARTITION BY _dc_attr, _dc_label_key, _dc_cluster_label) AS _dc_n,
           coalesce(fsum(_dc_sum ORDER BY _dc_sum ASC), sum(_dc_value_count))
               / nullif(sum(sum(_dc_non_null_count)) OVER (PARTITION BY _dc_attr, _dc_element, _dc_label_key, _dc_cluster_label), 0) AS _dc_in_cluster,
           sqrt(coalesce(
               fsum(fsum(_dc_non_null_count::DOUBLE / nullif(_dc_table_count, 0) * (_dc_variance + (_dc_sum / _dc_non_null_count - _dc_overall) ** 2)))
                   OVER (PARTITION BY _dc_attr, _dc_element),
               if(_dc_text IS NULL, NULL, _dc_overall * (1 - _dc_overall))
           )) AS _dc_stddev
    FROM _dc_partial_aggregates JOIN (SELECT * RENAME (_dc_text AS _dc_table_text) FROM _dc_table_statistics) USING (_dc_attr, _dc_element)
    WHERE _dc_text IS NOT DISTINCT FROM _dc_table_text GROUP BY _dc_label_key, _dc_cluster_label, _dc_attr, _dc_element, _dc_text, _dc_overall
)
SELECT _dc_cluster_label AS cluster, _dc_n::BIGINT AS n, decode(_dc_attr) || if(_dc_element > 0, '[' || _dc_element || ']', '') AS attr,
       decode(_dc_text) AS value, _dc_in_cluster AS in_cluster, _dc_overall AS overall,
       CASE WHEN NOT isfinite(_dc_stddev) THEN error(_dc_caller || ': column "' || decode(_dc_attr) || '" is too large to square; rescale it')
            WHEN _dc_stddev > 1e-14 * abs(_dc_overall) THEN round((_dc_in_cluster - _dc_overall) / _dc_stddev, 6) ELSE 0 END AS score
FROM _dc_cluster_statistics JOIN _dc_attrs USING (_dc_attr) WHERE _dc_observation_count > 0 AND (_dc_text IS NULL OR _dc_in_cluster >= _dc_overall)
QUALIFY row_number() OVER (
    PARTITION BY _dc_attr, _dc_element, _dc_label_key, _dc_cluster_label
    ORDER BY _dc_in_cluster - _dc_overall DESC NULLS LAST, _dc_in_cluster DESC, _dc_text ASC NULLS LAST
) <= try_cast(top AS DOUBLE)
ORDER BY _dc_label_key ASC, _dc_cluster_label ASC NULLS LAST, _dc_column_index ASC, _dc_element ASC NULLS LAST,
         _dc_in_cluster - _dc_overall DESC NULLS LAST, _dc_in_cluster DESC, _dc_text ASC NULLS LAST;
