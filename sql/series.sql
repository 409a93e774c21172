-- Time series.

CREATE FUNCTION _dc_match_shapelet RETURNS STRUCT(distance DOUBLE, start BIGINT) AS 'ushapelets.jobs.distances.match_shapelets';

-- The smallest z-normalised, length-normalised Euclidean distance from a shapelet to any window of a series,
-- or NULL if no window fits.
-- Example: SELECT id, sdist([0, 0, 1, 1], series) FROM trace
CREATE MACRO sdist(shapelet, series) AS
_dc_match_shapelet(_dc_caller, current_setting('threads'), _dc_to_arrow_types(shapelet), _dc_to_arrow_types(series)).distance;

-- The distance of sdist, and the position where the nearest window starts.
-- Example: SELECT id, sdist_match([0, 0, 1, 1], series).start FROM trace
CREATE MACRO sdist_match(shapelet, series) AS
_dc_match_shapelet(_dc_caller, current_setting('threads'), _dc_to_arrow_types(shapelet), _dc_to_arrow_types(series));

CREATE FUNCTION _dc_get_shapelets RETURNS TABLE (
    rank INTEGER, position BIGINT, start BIGINT, length BIGINT, gap DOUBLE, threshold DOUBLE,
    n_near BIGINT, n_far BIGINT, shapelet DOUBLE[], channel VARCHAR
);

CREATE JOB discover_shapelets AS 'ushapelets.jobs.searching.find_shapelets';

-- The job returns the position of each shapelet's source row; the join adds that row's id with its original type.
CREATE MACRO _dc_discover_shapelets(_dc_caller, _dc_series, _dc_id_column, _dc_arguments) AS TABLE
WITH _dc_numbered_rows AS (
    SELECT * EXCLUDE (_dc_ids), struct_extract_at(_dc_ids, 1) AS _dc_id, create_sort_key(_dc_id, 'ASC NULLS LAST') AS "_dc_id_sort_key"
    FROM (
        SELECT *, struct_pack(*COLUMNS(lambda _dc_column: _dc_column = '_dc_position' OR _dc_is_named(_dc_column, _dc_id_column))) AS _dc_ids
        FROM (SELECT *, row_number() OVER () AS "_dc_position" FROM _dc_source)
    )
),
_dc_rows AS MATERIALIZED (FROM _dc_select_columns('_dc_numbered_rows', _dc_series)),
_dc_shapelets AS MATERIALIZED (
    SELECT unnest(_dc_get_shapelets(_dc_token), max_depth := 2)
    FROM _dc_run_scans(_dc_caller, 'discover_shapelets', '_dc_rows', _dc_arguments)
)
SELECT _dc_shapelets.rank, _dc_row._dc_id AS source_id, _dc_shapelets.* EXCLUDE (rank, position)
FROM _dc_rows JOIN _dc_shapelets ON _dc_row._dc_position = _dc_shapelets.position
ORDER BY _dc_shapelets.rank ASC;

-- Finds shapelets that each split the series in two, by random local search. The selection 'auto' takes those that
-- together separate the clusters; 'gap' takes the largest gap in each round, as in the paper.
-- Example: SELECT * FROM rls_ushapelets('trace')
CREATE MACRO rls_ushapelets(
    source SOURCE, series := NULL, id := NULL, r := 1000, min_length := NULL, max_length := NULL, radius := 2,
    balance := 0.2, max_shapelets := 20, seed := 0, selection := 'auto'
) AS TABLE
FROM _dc_discover_shapelets(_dc_caller, series, id, {
    'method': 'rls', 'series': series, 'id': id, 'r': r, 'min_length': min_length, 'max_length': max_length,
    'radius': radius, 'balance': balance, 'max_shapelets': max_shapelets, 'seed': seed, 'selection': selection
});

-- Finds shapelets like rls_ushapelets with the selection 'gap', by the search method 'rls', 'random',
-- 'brute_force', 'sush' or 'exhaustive'.
-- Example: FROM ushapelets('trace', method := 'sush', min_length := 40, max_length := 40)
CREATE MACRO ushapelets(
    source SOURCE, method := 'rls', series := NULL, id := NULL, r := 1000, min_length := NULL, max_length := NULL,
    radius := 2, balance := 0.2, max_shapelets := 20, seed := 0
) AS TABLE
FROM _dc_discover_shapelets(_dc_caller, series, id, {
    'method': method, 'series': series, 'id': id, 'r': r, 'min_length': min_length, 'max_length': max_length,
    'radius': radius, 'balance': balance, 'max_shapelets': max_shapelets, 'seed': seed, 'selection': 'gap'
});

CREATE FUNCTION _dc_compute_shapelet_distances RETURNS DOUBLE[];

CREATE JOB ushapelet_distances AS 'ushapelets.jobs.distances.create_distance_mapper';

-- Adds to each row the list of its distances to some shapelets, in order of their rank.
-- Example: WITH s AS (FROM rls_ushapelets('trace', r := 100)) SELECT id, distances FROM ushapelet_distances('trace', 's')
CREATE MACRO ushapelet_distances(source SOURCE, shapelets MODEL, series := NULL) AS TABLE
SELECT * RENAME (_dc_added AS distances) FROM _dc_map(
    _dc_caller, 'ushapelet_distances', _dc_compute_shapelet_distances(_dc_token, _dc_to_arrow_types(_dc_source)),
    (SELECT list(_dc_row) FROM _dc_select_columns('_dc_model', ['rank', 'shapelet', 'channel'])), {'series': series}
);

CREATE MODEL ushapelet AS 'ushapelets.jobs.model.SeriesModel';

CREATE FUNCTION _dc_get_series_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, description VARCHAR, rule_precision DOUBLE, rule_recall DOUBLE, predicate VARCHAR,
    shapelets STRUCT(number INTEGER, is_near BOOLEAN, threshold DOUBLE, shapelet DOUBLE[], channel VARCHAR)[],
    center DOUBLE[],
    features STRUCT(
        channel INTEGER, stride INTEGER, differenced BOOLEAN, shapelet DOUBLE[], height FLOAT,
        mean FLOAT[], spread FLOAT[], weights FLOAT[]
    )[],
    prototype DOUBLE[][], examples DOUBLE[][][],
    model VARCHAR
);

-- Descriptions use the source's times. NULL already selects every column.
CREATE MACRO _dc_add_time_columns(_dc_names) AS
if(_dc_names IS NULL, NULL, list_concat(_dc_to_name_list(_dc_names), ['start_time', 'step']));

CREATE JOB ushapelet_fit AS 'ushapelets.jobs.fitting.fit_model';

-- Clusters series by their shapes, and gives each cluster a description and a rule. The method 'auto' is the most accurate;
-- a method of ushapelets gives its paper's clustering.
-- Example: SELECT cluster, n, description FROM ushapelet_fit('trace', k := 4)
CREATE MACRO ushapelet_fit(
    source REPEATABLE_SOURCE, k := NULL, method := 'auto', series := NULL, r := 1000, min_length := NULL, max_length := NULL,
    radius := 2, balance := NULL, max_shapelets := 20, seed := 0, min_k := NULL, max_k := NULL
) AS TABLE
SELECT unnest(_dc_get_series_model(_dc_token), max_depth := 2) FROM _dc_fit(_dc_caller, 'ushapelet_fit', _dc_add_time_columns(series), {
    'k': k, 'method': method, 'series': series, 'r': r, 'min_length': min_length, 'max_length': max_length,
    'radius': radius, 'balance': balance, 'max_shapelets': max_shapelets, 'seed': seed,
    'min_k': min_k, 'max_k': max_k, 'fits_rules': _dc_caller = 'ushapelet_fit'
});

-- Labels each series by its shapes.
-- Example: SELECT id, cluster FROM ushapelet_cluster('trace', k := 4)
CREATE MACRO ushapelet_cluster AS LABELS OF ushapelet_fit;
