import gzip
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_query_fails, fetch_rows, get_data_path

EXPECTED = [(1, "2", [0.5, None, -15]), (2, "-1", [1.25, 2])]
NUMERIC_ATTRIBUTES = "@ATTRIBUTE a numeric\n\t@attribute 'b % c' REAL % note\n@attribute d\tinteger\n"
FILE_CONTENTS = {
    "tabs": "2\t0.5\tNaN\t-15\n-1\t1.25\t2\tNaN\n",
    "commas": "2,0.5,,-15,,\n-1, 1.25, 2\n",
    "spaces": "   2.0000000e+00   5.0e-01   NaN  -1.5e+01\n  -1.0000000e+00   1.25e+00   2.0e+00   NaN\n",
    "semicolons": "2;0,5;;-15\n-1;1,25;2;\n;;;\n",
    "quoted": '"2","0.5","NaN","-15"\n"-1","1.25","2",""\n',
    "ts": '# A "note": it\'s, here\n@problemName x\n@classLabel true 2 -1\n@data\n0.5,?,-15:2\n1.25,2:-1\n',
    "arff": f"% note\n@relation x\n{NUMERIC_ATTRIBUTES}@attribute target {{2,-1}}\n@data\n0.5,?,-15,2\n1.25,2,?,-1\n",
}
TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n \n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("file_format", FILE_CONTENTS)
def test_each_format_is_read_in_each_text_variant(con, tmp_path, file_format):
    for variant, convert_text in TEXT_VARIANTS.items():
        (path := tmp_path / f"{variant}'s.txt").write_bytes(convert_text(FILE_CONTENTS[file_format]).encode())
        assert fetch_rows(con, "FROM read_ucr(?)", [str(path)]) == EXPECTED, variant


def test_several_files_and_compression(con, tmp_path):
    (tmp_path / "a.ts").write_text(FILE_CONTENTS["ts"])
    (tmp_path / "b.tsv.gz").write_bytes(gzip.compress(FILE_CONTENTS["tabs"].encode()))
    assert fetch_rows(con, f"FROM read_ucr('{tmp_path}/*')") == EXPECTED + [(id + 2, *rest) for id, *rest in EXPECTED]


def test_channels_and_files_without_labels(con, tmp_path):
    (path := tmp_path / "two.ts").write_text("@classLabel false\n@data\n1,2:3,4\n")
    assert fetch_rows(con, f"FROM read_ucr('{path}', channel := 2)") == [(1, None, [3, 4])]
    assert_query_fails(con, f"FROM read_ucr('{path}')", "read_ucr: ", "2 channels")


@pytest.mark.parametrize(
    ("text", "cause"), [("label,t1,t2\n1,2,3\n", '"t1"'), ("1|2|3\n", "no values"), ("A title,,\n1,2,3\n", "A title")]
)
def test_unsupported_files_are_rejected(con, tmp_path, text, cause):
    (path := tmp_path / "other.csv").write_text(text)
    assert_query_fails(con, f"FROM read_ucr('{path}')", "read_ucr: ", cause)


def read_text(con, tmp_path, text, arguments=""):
    (path := tmp_path / "series.txt").write_text(text)
    return fetch_rows(con, f"SELECT label, series FROM read_ucr('{path}'{arguments})")


def test_arff_data_syntax(con, tmp_path):
    lines = {
        r"1,2,3,'it\'s, 5%'": ("it's, 5%", [1, 2, 3]),
        '1 2\t3 "a b" % a note, with commas': ("a b", [1, 2, 3]),
        "1,'2',3,?": (None, [1, 2, 3]),
        "1,2,3,'?'": ("?", [1, 2, 3]),
        "1,2,3,x,{0.5}": ("x", [1, 2, 3]),
        "{1 7, 3 'a b'}": ("a b", [0, 7, 0]),
        "{0 ?, 2 4}, {2}": ("x", [None, 0, 4]),
        "{}": ("x", [0, 0, 0]),
    }
    header = f"@relation r\n{NUMERIC_ATTRIBUTES}@attribute kind {{x, 'a b'}}\n@DATA % note\n"
    assert read_text(con, tmp_path, header + "\n% note\n".join(lines)) == [*lines.values()]


def test_arff_class_may_come_first_and_other_text_is_ignored(con, tmp_path):
    header = f"@attribute kind {{#1}}\n{NUMERIC_ATTRIBUTES}@attribute day date 'yyyy-MM'\n@attribute note string\n"
    assert read_text(con, tmp_path, header + "@data\n#1,1,2,3,2026-01,'a'\n") == [("#1", [1, 2, 3])]


def test_relational_arff_has_a_channel_for_each_row(con, tmp_path):
    text = f"@attribute s relational\n{NUMERIC_ATTRIBUTES}@end s\n@attribute y numeric\n@data\n'1,2,3\\n4,5,?',0.5\n"
    assert read_text(con, tmp_path, text, ", 2") == [("0.5", [4, 5])]


def test_ts_timestamps_and_targets(con, tmp_path):
    text = """A description.\n@TimeStamps true\n@targetLabel true\n@data
        (2026-01-01 10:00:00,1),(2026-01-01 11:00:00,?), (2026-01-01 12:00:00, 3):(0,4),(1,5)::0.25"""
    assert [read_text(con, tmp_path, text, f", {channel}") for channel in (1, 2, 3)] == [
        [("0.25", series)] for series in ([1, None, 3], [4, 5], [])
    ]


def test_line_above_the_csv_readers_default_limit(con, tmp_path):
    text = "@data\n" + ":".join(",".join([f"{channel}.000000000"] * 5000) for channel in range(50))
    assert read_text(con, tmp_path, text, ", 50") == [(None, [49] * 5000)]


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("1,2,3\n", ", 2", "no channel 2"),
        ("1,2,3\n", ", 0", "channel must be at least 1"),
        ("1,2,3\n1,4,5 kW\n", "", "series 2, in '"),
        ("@classLabel true a\n1,2:a\n", "", "no @data line"),
        ("@classLabel true a\n@data\n1,2\n", "", "has no label"),
        (f"{NUMERIC_ATTRIBUTES}@data\n1,2\n", "", "has 2 values, but the header declares 3"),
        (f"{NUMERIC_ATTRIBUTES}@data\n1,,2\n", "", "has 2 values"),
        (f"{NUMERIC_ATTRIBUTES}@data\n1,2,'\n", "", "quote that is not closed"),
        (f"{NUMERIC_ATTRIBUTES}@data\n{{3 1}}\n", "", 'sparse index "3"'),
    ],
)
def test_malformed_files_are_rejected(con, tmp_path, text, arguments, cause):
    (path := tmp_path / "bad.txt").write_text(text)
    assert_query_fails(con, f"FROM read_ucr('{path}'{arguments})", "read_ucr: ", cause)


def test_archive_files_equal_the_parquet_copies(con):
    for path in Path(get_data_path("formats")).iterdir():
        name = path.name.split("_")[0]
        actual = fetch_rows(con, "SELECT label, series FROM read_ucr(?)", [str(path)])
        expected = fetch_rows(
            con,
            "SELECT label, series FROM read_parquet(?) LIMIT ?",
            [get_data_path(f"ucr*/{name}.parquet"), len(actual)],
        )
        assert len(actual) >= 28
        for (label, series), (expected_label, expected_series) in zip(actual, expected, strict=True):
            assert label == expected_label
            np.testing.assert_allclose(series, expected_series, atol=1e-4)
