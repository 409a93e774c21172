-- Fuzzy c-means, and classes that follow changing data.

CREATE MODEL fuzzy AS 'fuzzy.jobs.model.FuzzyModel';

CREATE FUNCTION _dc_get_fuzzy_model RETURNS TABLE (
    cluster INTEGER, n BIGINT, center DOUBLE[], age INTEGER, idle INTEGER,
    state STRUCT(center DOUBLE[], "position" DOUBLE[], weight DOUBLE, "share" DOUBLE, missed DOUBLE, radius DOUBLE, reach DOUBLE),
    memory STRUCT(n DOUBLE, mean DOUBLE[], scatter DOUBLE[], recent DOUBLE)[],
    history STRUCT(
        cycle INTEGER, cluster INTEGER, event TINYINT, center DOUBLE[], n BIGINT, age INTEGER, n_new BIGINT,
        drifted BOOLEAN, batch BIGINT, merged_into INTEGER
    )[],
    counted BLOB,
    model VARCHAR, statistics VARCHAR, description VARCHAR
);

CREATE JOB fuzzy_fit AS 'fuzzy.jobs.fitting.fit_model';

-- Fits fuzzy c-means. The fuzzifier m is 2 unless that would collapse the centers; start lists the initial centers.
-- The model's updates read the same weight_column.
-- Example: SELECT cluster, n, center FROM fuzzy_fit('customers', ['age', 'spend'], k := 3)
CREATE MACRO fuzzy_fit(
    source REPEATABLE_SOURCE, columns := NULL, k := NULL, m := NULL, scale := 'auto', start := NULL, seed := 0,
    column_weights := NULL, missing := 'use', min_k := NULL, max_k := NULL, weight_column := NULL
) AS TABLE
SELECT unnest(_dc_get_fuzzy_model(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'fuzzy_fit', NULL, {
    'columns': columns, 'k': k, 'm': m, 'scale': scale, 'start': start, 'seed': seed,
    'column_weights': column_weights, 'missing': missing, 'min_k': min_k, 'max_k': max_k,
    'weight_column': weight_column, 'is_summarized': _dc_caller = 'fuzzy_fit'
});

-- Labels each row with the fuzzy class in which its membership is highest.
-- Example: FROM fuzzy_cluster('customers', ['age', 'spend'], k := 3)
CREATE MACRO fuzzy_cluster AS LABELS OF fuzzy_fit;

CREATE JOB fuzzy_update AS 'fuzzy.jobs.fitting.update_model';

-- Returns the model after one cycle on a batch: moves, merges, creates and eliminates classes.
-- decay is the fraction of its weight that a class loses per cycle; alpha, beta and strength select the paper's rules.
-- repeats settles rows that equal counted ones: 'auto' raises an error, 'skip' omits them and 'absorb' counts them.
-- Example: WITH m AS (FROM fuzzy_fit('customers', ['age', 'spend'], k := 3))
-- SELECT cluster, n, center FROM fuzzy_update('new_customers', 'm')
CREATE MACRO fuzzy_update(
    source REPEATABLE_SOURCE, model MODEL, alpha := NULL, beta := NULL, idle_cycles := 3, decay := 0, strength := NULL,
    repeats := 'auto'
) AS TABLE
SELECT unnest(_dc_get_fuzzy_model(_dc_token), max_depth := 2)
FROM _dc_fit(_dc_caller, 'fuzzy_update', NULL, {
    'alpha': alpha, 'beta': beta, 'idle_cycles': idle_cycles, 'decay': decay, 'strength': strength, 'repeats': repeats
}, _dc_payload := (FROM _dc_collect_model(_dc_caller)));

CREATE FUNCTION _dc_get_fuzzy_memberships RETURNS STRUCT("key" INTEGER, "value" DOUBLE)[];

CREATE JOB fuzzy_memberships AS 'fuzzy.jobs.queries.create_membership_mapper';

-- Adds memberships to each row: a map from each cluster to the row's membership in it. They sum to 1.
-- Example: WITH m AS (FROM fuzzy_fit('customers', ['age', 'spend'], k := 3)) FROM fuzzy_memberships('new_customers', 'm')
CREATE MACRO fuzzy_memberships(source SOURCE, model MODEL) AS TABLE
SELECT * EXCLUDE (_dc_added), map_from_entries(_dc_added) AS memberships
FROM _dc_map(
    _dc_caller, 'fuzzy_memberships',
    _dc_get_fuzzy_memberships(_dc_token, _dc_to_arrow_types(_dc_source)), (FROM _dc_collect_model(_dc_caller))
);

CREATE FUNCTION _dc_get_fuzzy_history RETURNS TABLE (
    cycle INTEGER, cluster INTEGER, event VARCHAR, center DOUBLE[], n BIGINT, age INTEGER, n_new BIGINT, drifted BOOLEAN,
    merged_into INTEGER
);

CREATE JOB fuzzy_history AS 'fuzzy.jobs.queries.read_history';

-- Returns each class's event in each cycle: created, moved, unchanged, eliminated or merged. The fit is cycle 0.
-- Example: WITH m AS (FROM fuzzy_fit('customers', ['age', 'spend'], k := 3)), later AS (FROM fuzzy_update('new_customers', 'm'))
-- FROM fuzzy_history('later')
CREATE MACRO fuzzy_history(model MODEL) AS TABLE
SELECT unnest(_dc_get_fuzzy_history(_dc_token), max_depth := 2)
FROM _dc_query_model(_dc_caller, 'fuzzy_history');
