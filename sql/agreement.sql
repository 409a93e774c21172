-- Aggregates that compare two labellings. Labels are equal as in GROUP BY, so NULL is one label.

CREATE FUNCTION _dc_compute_agreement RETURNS DOUBLE AS 'scoring.jobs.compute_agreement';

-- The stable ascending and descending orders of a list of labels, which together show the labels that are equal.
-- DuckDB must compare them, since histogram ignores collations. A one-element list binds the labels to a name.
CREATE MACRO _dc_grade_labels(_dc_labels) AS list_transform([_dc_labels], lambda _dc_list: {
    'ascending': list_grade_up(_dc_list, 'ASC', 'NULLS LAST'), 'descending': list_grade_up(_dc_list, 'DESC', 'NULLS LAST')
});

-- list_grade_up applies a collation only inside a struct.
CREATE MACRO _dc_wrap_label(_dc_label) AS {'key': _dc_to_binary_key(_dc_label), 'label': _dc_label};

CREATE MACRO _dc_score_cells(_dc_measure, _dc_cells) AS _dc_compute_agreement(
    _dc_measure,
    _dc_grade_labels(list_transform(map_keys(_dc_cells), lambda _dc_key: _dc_wrap_label(_dc_key.a))),
    _dc_grade_labels(list_transform(map_keys(_dc_cells), lambda _dc_key: _dc_wrap_label(_dc_key.b))),
    map_values(_dc_cells)
);

-- The fraction of pairs of rows on which two labellings agree.
-- Example: SELECT rand_index(label, cluster) FROM ushapelet_cluster('trace', k := 4)
CREATE MACRO rand_index(a, b) AS _dc_score_cells(_dc_caller, histogram({'a': a, 'b': b}));

-- The Rand index corrected for chance: 0 for unrelated labellings, 1 for equal ones.
-- Example: SELECT adjusted_rand_index(label, cluster) FROM ushapelet_cluster('trace', k := 4)
CREATE MACRO adjusted_rand_index(a, b) AS _dc_score_cells(_dc_caller, histogram({'a': a, 'b': b}));

-- The mutual information of two labellings, over the mean of their entropies.
-- Example: SELECT nmi(label, cluster) FROM ushapelet_cluster('trace', k := 4)
CREATE MACRO nmi(a, b) AS _dc_score_cells(_dc_caller, histogram({'a': a, 'b': b}));

-- The fraction of rows whose true label is the most frequent in their cluster.
-- Example: SELECT purity(label, cluster) FROM ushapelet_cluster('trace', k := 4)
CREATE MACRO purity(truth, cluster) AS _dc_score_cells(_dc_caller, histogram({'a': truth, 'b': cluster}));
