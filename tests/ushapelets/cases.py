from functools import partial

from tests.support import Case
from tests.ushapelets.reference import generate_sine_series

generate_table = partial(generate_sine_series, (60, 40, 30), (64, 72))

CASES = [
    Case("ushapelet", generate_table, ("series",), "series := 'series', k := 3, r := 200"),
    Case(
        "ushapelet",
        generate_table,
        ("series",),
        "series := 'series', k := 3, method := 'rls', r := 40, min_length := 28, max_length := 32, max_shapelets := 3",
    ),
]
