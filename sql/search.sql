-- Nearest-neighbor search.

-- A cell with a source_cell takes its vectors from that cell of the previous index.
CREATE FUNCTION _dc_get_index_cells RETURNS TABLE (
    cell INTEGER, cluster INTEGER, n INTEGER, ids VARCHAR[], ranks INTEGER[], vectors BLOB[], model VARCHAR,
    source_cell INTEGER
);

-- Bytes that sort as the id does; the empty text keeps a short key a BLOB. create_sort_key does not normalize intervals,
-- and ignores a column's own collation, which only get_type shows. For other ids the optimizer removes the window.
CREATE MACRO _dc_create_id_key(_dc_id) AS CASE
    WHEN typeof(_dc_id) = 'INTERVAL' OR (typeof(_dc_id) = 'VARCHAR' AND get_type(_dc_id) <> get_type(''::VARCHAR))
    THEN create_sort_key(dense_rank() OVER (ORDER BY _dc_id ASC NULLS LAST), 'ASC NULLS LAST')
    ELSE create_sort_key(_dc_id, 'ASC NULLS LAST', '', 'ASC NULLS LAST')
END;

CREATE JOB subspace_index AS 'subspace.search.jobs.building.build_index';

-- Builds an index for subspace_search, as a table. metric is 'euclidean', 'manhattan', 'cosine' or 'dot'.
-- Example: SELECT cell, cluster, n FROM subspace_index('items', 'id', ['vec'])
CREATE MACRO subspace_index(
    source REPEATABLE_SOURCE, id := 'id', columns := NULL, model := NULL, metric := 'euclidean', seed := 0
) AS TABLE
WITH _dc_no_model AS (SELECT NULL),
_dc_model AS NOT MATERIALIZED (FROM query_table(model)),
_dc_model_rows AS (FROM _dc_collect_model(_dc_caller)),
_dc_keyed_rows AS NOT MATERIALIZED (
    SELECT * EXCLUDE (_dc_filler), struct_extract_at(
        row(*COLUMNS(lambda _dc_column: _dc_is_named_or_filler(_dc_column, id))), 1
    ) AS _dc_key
    FROM (SELECT *, true AS "_dc_filler" FROM _dc_source)
),
_dc_sortable_rows AS NOT MATERIALIZED (
    SELECT * EXCLUDE (_dc_key), _dc_key::VARCHAR AS "_dc_id", _dc_create_id_key(_dc_key) AS "_dc_sort_key" FROM _dc_keyed_rows
),
_dc_rows AS NOT MATERIALIZED (FROM _dc_select_columns('_dc_sortable_rows', columns))
SELECT cell, cluster, n, cast_to_type(ids[1], (SELECT _dc_key FROM _dc_keyed_rows)) AS first_id, ids, ranks, vectors, _dc_cells.model
FROM (
    SELECT unnest(_dc_get_index_cells(_dc_token), max_depth := 2)
    FROM _dc_run_scans(
        _dc_caller, 'subspace_index', '_dc_rows',
        _dc_add_memory_limit({'id': id, 'columns': columns, 'model': model, 'metric': metric, 'seed': seed}),
        (FROM query_table(CASE WHEN model IS NULL THEN '_dc_no_model' ELSE '_dc_model_rows' END))
    )
) _dc_cells;

-- cast_to_type rejects the type of a bare NULL.
CREATE MACRO _dc_type_null(_dc_value) AS replace_type(_dc_value, NULL, NULL::VARCHAR);

-- The columns of the index _dc_model. Those that another table lacks are NULL, so that the job reports the error.
CREATE MACRO _dc_read_index(_dc_caller) AS TABLE
SELECT try_cast(cell AS INTEGER) AS cell, _dc_type_null(first_id) AS first_id, try_cast(ids AS VARCHAR[]) AS ids,
       try_cast(ranks AS INTEGER[]) AS ranks, try_cast(vectors AS BLOB[]) AS vectors, model::VARCHAR AS model
FROM (
    FROM _dc_model UNION ALL BY NAME
    SELECT NULL AS cell, NULL AS first_id, NULL AS ids, NULL AS ranks, NULL AS vectors, NULL AS model WHERE false
);

-- Each id of the index _dc_model, in its own type, and its rank.
CREATE MACRO _dc_read_index_ids(_dc_caller) AS TABLE
SELECT try(cast_to_type(_dc_text, first_id)) AS _dc_key, _dc_previous_rank
FROM (SELECT first_id, unnest(ids) AS _dc_text, unnest(ranks) AS _dc_previous_rank FROM _dc_read_index(_dc_caller));

-- A value in the type of _dc_typed, or NULL if that cannot hold it. The first test is constant, so that a query reads
-- no vector column to find its ids.
CREATE MACRO _dc_convert_id(_dc_value, _dc_typed) AS CASE
    WHEN suffix(typeof(_dc_value), ']') AND NOT suffix(typeof(_dc_typed), ']') THEN NULL
    WHEN typeof(_dc_value) = typeof(_dc_typed)
        OR try(cast_to_type(cast_to_type(_dc_value::VARCHAR, _dc_typed)::VARCHAR, _dc_type_null(_dc_value))) = _dc_value
    THEN cast_to_type(_dc_value::VARCHAR, _dc_typed)
END;

-- Each row of a table, and its id in the type of the index _dc_model. Only the index's rows name the id column, so
-- every column is tested for that name as the query runs.
CREATE MACRO _dc_find_ids(_dc_caller, _dc_table) AS TABLE
SELECT _dc_identified AS _dc_source_row, coalesce(UNPACK(
    CASE WHEN _dc_normalize_name(alias(COLUMNS(_dc_identified.*))) = _dc_id_name
    THEN _dc_convert_id(COLUMNS(_dc_identified.*), _dc_typed_id) END
)) AS _dc_key
FROM query_table(_dc_table) _dc_identified, (
    SELECT first_id AS _dc_typed_id, _dc_normalize_name(try(model ->> '$.settings.id')) AS _dc_id_name
    FROM _dc_read_index(_dc_caller) LIMIT 1
);

CREATE FUNCTION _dc_is_cell_requested RETURNS BOOLEAN;

CREATE JOB subspace_index_update AS 'subspace.search.jobs.updating.update_index';

-- Returns the next index: the source's new ids inserted, and changed ones replaced. With delete_missing, the ids that
-- the source lacks are removed.
-- Example: WITH i AS (FROM subspace_index('items', 'id', ['vec'])), batch AS (SELECT id + 5000 AS id, vec FROM items LIMIT 9)
-- SELECT cell, cluster, n FROM subspace_index_update('batch', 'i')
CREATE MACRO subspace_index_update(source REPEATABLE_SOURCE, index MODEL, delete_missing := false) AS TABLE
WITH _dc_keyed_rows AS NOT MATERIALIZED (FROM _dc_find_ids(_dc_caller, '_dc_source')),
_dc_rows AS (
    SELECT struct_insert(
        _dc_to_arrow_types(_dc_source_row), "_dc_id" := _dc_key::VARCHAR, "_dc_sort_key" := _dc_create_id_key(_dc_key)
    ) AS _dc_row
    FROM _dc_keyed_rows
),
_dc_keys AS (FROM _dc_read_index_ids(_dc_caller) UNION ALL SELECT _dc_key, NULL FROM _dc_keyed_rows),
_dc_ranks AS (SELECT {'previous_rank': _dc_previous_rank, 'sort_key': _dc_create_id_key(_dc_key)} AS _dc_row FROM _dc_keys),
_dc_step0 AS MATERIALIZED (
    FROM _dc_start(
        _dc_caller, 'subspace_index_update', _dc_add_memory_limit({'delete_missing': delete_missing}),
        _dc_describe_source(_dc_caller), (SELECT count(*) FROM _dc_source),
        (
            WITH _dc_cells AS (
                SELECT COLUMNS(lambda _dc_column: NOT _dc_is_named(_dc_column, 'vectors'))
                FROM (SELECT *, true AS "_dc_filler" FROM _dc_model)
            ), _dc_model AS NOT MATERIALIZED (FROM _dc_cells)
            FROM _dc_collect_model(_dc_caller)
        )
    )
),
_dc_step1 AS MATERIALIZED (FROM _dc_scan('_dc_step0', '_dc_rows')),
_dc_step2 AS MATERIALIZED (FROM _dc_scan('_dc_step1', '_dc_ranks')),
_dc_requested_cells AS (
    SELECT {'cell': cell, 'vectors': vectors} AS _dc_row FROM _dc_read_index(_dc_caller), _dc_step2
    WHERE _dc_is_cell_requested(_dc_token, {'cell': cell})
),
_dc_next_cells AS MATERIALIZED (
    SELECT unnest(_dc_get_index_cells(_dc_token)) AS _dc_cell FROM _dc_scan('_dc_step2', '_dc_requested_cells')
)
SELECT _dc_cell.cell, _dc_cell.cluster, _dc_cell.n,
       cast_to_type(_dc_cell.ids[1], (SELECT first_id FROM _dc_read_index(_dc_caller) LIMIT 0)) AS first_id,
       _dc_cell.ids, _dc_cell.ranks, vectors, _dc_cell.model
FROM (
    SELECT _dc_cell, vectors FROM _dc_read_index(_dc_caller)
    JOIN (FROM _dc_next_cells WHERE _dc_cell.source_cell > 0) ON cell = _dc_cell.source_cell
    UNION ALL SELECT _dc_cell, _dc_cell.vectors FROM _dc_next_cells WHERE _dc_cell.source_cell = 0
);

-- A table's name as quoted identifiers, or '_dc_model' for any other text, such as a path.
CREATE MACRO _dc_quote_index_name(_dc_name) AS CASE
    WHEN regexp_full_match(_dc_name, '(\w+|"[^"]+")(\.(\w+|"[^"]+")){0,2}')
    THEN regexp_replace(_dc_name, '"([^"]+)"|(\w+)', '"\1\2"', 'g')
    WHEN regexp_full_match(_dc_name, '[^"./\\]+') THEN '"' || _dc_name || '"'
    ELSE '_dc_model'
END;

CREATE FUNCTION _dc_find_neighbors RETURNS STRUCT(rank INTEGER, id VARCHAR, distance DOUBLE)[];

CREATE JOB subspace_search AS 'subspace.search.jobs.searching.search_index';

-- The columns of a table of allowed ids, and those ids' ranks in the index _dc_model.
CREATE MACRO _dc_find_allowed_ranks(_dc_caller, _dc_table) AS TABLE
SELECT (SELECT list(column_name) FROM (DESCRIBE FROM query_table(_dc_table))) AS _dc_among_columns, list(_dc_previous_rank) AS _dc_ranks
FROM _dc_read_index_ids(_dc_caller) _dc_indexed SEMI JOIN _dc_find_ids(_dc_caller, _dc_table) _dc_allowed
ON _dc_indexed._dc_key = _dc_allowed._dc_key
AND _dc_to_binary_key(_dc_indexed._dc_key) IS NOT DISTINCT FROM _dc_to_binary_key(_dc_allowed._dc_key);

-- Returns the k nearest indexed rows for each query row. Exact, unless recall sets a target below 1, or probes limits
-- the number of cells scanned. among names a table of the ids that may be returned.
-- Example: WITH i AS (FROM subspace_index('items', 'id', ['vec'])) FROM subspace_search('queries', 'i', k := 3)
CREATE MACRO subspace_search(queries SOURCE, index MODEL, k := 10, probes := NULL, recall := NULL, among := NULL) AS TABLE
-- Planning dominates a small search, so this joins its steps instead of nesting them through _dc_start and _dc_scan.
-- The constant subqueries are fallbacks for columns that a non-index table lacks, so that the job reports the error.
WITH _dc_no_filter AS (SELECT NULL AS _dc_among_columns, NULL AS _dc_ranks),
_dc_filter AS (FROM _dc_find_allowed_ranks(_dc_caller, among)),
_dc_step0 AS MATERIALIZED (
    FROM (
        SELECT _dc_start_job(
            _dc_build_context(_dc_caller, 'subspace_search', _dc_describe_source(_dc_caller), -1, false),
            {'k': k, 'probes': probes, 'recall': recall, 'among': among, 'among_columns': _dc_among_columns, 'fingerprint': {
                'database': _dc_database(), 'name': index, 'catalog_hash': _dc_catalog_hash, 'row_hash': _dc_row_hash,
                'last_row_id': _dc_last_row_id, 'transaction': txid_current()
            }},
            _dc_ranks
        ) AS _dc_start_result
        FROM query_table(CASE WHEN among IS NULL OR typeof(among) <> 'VARCHAR' THEN '_dc_no_filter' ELSE '_dc_filter' END),
        -- These validate the cached index. The model column has a content checksum, which detects another index. DuckDB
        -- updates a list by appending a row, which changes rowid. query_table would hide that column.
        query(
            'SELECT sum(_dc_hash) AS _dc_row_hash, max(_dc_row_id) AS _dc_last_row_id '
            'FROM (SELECT NULL AS cell, NULL AS cluster, NULL AS n, NULL AS model, NULL::BIGINT AS rowid), '
            '(SELECT hash(cell, cluster, n, model, rowid) AS _dc_hash, rowid AS _dc_row_id FROM '
            || _dc_quote_index_name(index) || ')'
        ),
        (
            SELECT sum(hash(table_oid, estimated_size, sql)) AS _dc_catalog_hash FROM duckdb_tables()
            WHERE lower(table_name) = lower(trim(split_part(index, '.', -1), '"'))
        )
    ) WHERE _dc_raise_on_error(_dc_start_result)
),
-- DuckDB pushes this join's condition into the scan, so a cached index is not read.
_dc_step1 AS MATERIALIZED (
    SELECT _dc_load_result.token AS _dc_token FROM (
        SELECT _dc_finish_scan(_dc_start_result.token, _dc_feed_count) AS _dc_load_result
        FROM _dc_step0, (SELECT NULL AS cell), (
            SELECT count(error(_dc_feed_rows(_dc_start_result.token, _dc_to_arrow_types(_dc_model)))) AS _dc_feed_count
            FROM _dc_model, _dc_step0 WHERE cell > if(_dc_start_result.is_scanning, 0, 2147483646)
        )
    ) WHERE _dc_raise_on_error(_dc_load_result)
)
SELECT * EXCLUDE (_dc_neighbor), _dc_neighbor.rank AS rank,
       cast_to_type(_dc_neighbor.id, (
           SELECT _dc_typed_id FROM (SELECT 0 AS first_id), (SELECT first_id AS _dc_typed_id FROM _dc_model) LIMIT 0
       )) AS neighbor_id,
       _dc_neighbor.distance AS neighbor_distance
FROM (
    SELECT _dc_source.*, unnest(_dc_find_neighbors(_dc_token, _dc_to_arrow_types(_dc_source))) AS _dc_neighbor
    FROM _dc_source, _dc_step1
);
