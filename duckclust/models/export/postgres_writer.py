"""PostgreSQL's expressions. It raises on overflow, underflow and a failed cast, so each of them has a guard."""

from collections.abc import Iterable, Mapping, Sequence

from duckclust.core import Array
from duckclust.models.export.subquery_writer import SubqueryWriter
from duckclust.models.export.writer import MAX_DOUBLE, Body, TypeKind, format_case
from duckclust.models.predicates import format_double

NEGLIGIBLE = 1e-50  # A smaller scaled value counts as 0, so that no square of a product of differences underflows.
MIN_MAGNITUDE = NEGLIGIBLE * 1e20  # Beside a center this large, a negligible value is lost in rounding anyway.
MAX_UNIT = 1e250  # Multiplying or dividing NEGLIGIBLE by this stays in range.

_TYPE_NAMES = {
    "number": "int2,int4,int8,float4,float8,numeric,bool",
    "time": "date,timestamp,timestamptz",
    "interval": "interval",
}
# Without backslashes, whose meaning depends on standard_conforming_strings. The bounds keep it within NUMERIC's range.
_NUMBER_PATTERN = "^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?0*[0-9]{1,4})?$"


class PostgresWriter(SubqueryWriter):
    binary_collation = '"C"'
    max_columns = 1664
    optimization_fence = "OFFSET 0"

    def quote_text(self, text: str) -> str:
        literal = super().quote_text(text)
        return "E" + literal.replace("\\", "\\\\") if "\\" in text else literal

    def format_parameter(self, value: float) -> str:
        return self.format_number(value if abs(value) >= NEGLIGIBLE else 0.0)

    def _has_any_type(self, value: str, names: str) -> str:
        return f"pg_typeof({value}) = ANY('{{{names}}}'::regtype[])"

    def has_type(self, column: str, kind: TypeKind) -> str:
        return self._has_any_type(column, _TYPE_NAMES[kind])

    def cast_text(self, value: str) -> str:
        return f"{value}::text"

    def _parse_number(self, value: str, float4_cast: str) -> str:
        """Reads the value's text, because no other cast is valid for every type."""
        text = self.cast_text(value)

        def parse_text(names: list[str]) -> str:
            [trimmed], magnitude = names, f"abs({names[0]}::numeric)"
            is_invalid = f"""{trimmed} COLLATE "C" !~ '{_NUMBER_PATTERN}'"""
            is_huge, is_tiny = f"{magnitude} > 1.7976931348623158e308", f"{magnitude} < 2.5e-324"
            return format_case([(is_invalid, "NULL"), (is_huge, "NULL"), (is_tiny, 0)], f"{trimmed}::float8")

        branches = [
            (self._has_any_type(value, "float8,int2,int4,int8"), f"{text}::float8"),
            (self._has_any_type(value, "float4"), f"{text}{float4_cast}::float8"),
            (self._has_any_type(value, "bool"), f"{text}::bool::int"),
        ]
        return format_case(branches, self.bind([rf"btrim({text}, E' \t\n\r\f\013')"], parse_text))

    def cast_number(self, value: str) -> str:
        return self._parse_number(value, "::float4")

    def cast_category_number(self, column: str) -> str:
        return self._parse_number(column, "")

    def read_microseconds(self, column: str, is_temporal: bool) -> str:
        if is_temporal:
            return f"(EXTRACT(EPOCH FROM {column}) * 1000000)::float8"
        zoned, local = (self.read_microseconds(f"{column}::text::timestamp{suffix}", True) for suffix in ("tz", ""))
        return format_case([(self._has_any_type(column, "timestamptz"), zoned)], local)

    def read_list(self, column: str, width: int) -> Iterable[str]:
        first, *others = (self.cast_number(f"{column}[array_lower({column}, 1) + {index}]") for index in range(width))
        return [f"CASE WHEN cardinality({column}) = {width} THEN {first} END", *others]

    def read_items(self, column: str) -> str:
        item = self.create_name()
        number = f"regexp_replace({item}::text, '[.]0+$|([.][0-9]*[1-9])0+$', E'\\\\1')"
        is_finite = f"{item}::text NOT IN ('NaN', 'Infinity', '-Infinity')"
        is_number = self.has_type(item, "number")
        text = format_case([(is_number, number)], f"{item}::text")
        condition = f"{item} IS NOT NULL AND (NOT {is_number} OR {is_finite})"
        return f'ARRAY(SELECT DISTINCT {text} COLLATE "C" FROM unnest({column}) AS {item} WHERE {condition})'

    def cast_double(self, number: str) -> str:
        return f"{number}::float8"

    def look_up(self, values: Array, position: str) -> str:
        return f"('{{{','.join(map(format_double, values.tolist()))}}}'::float8[])[{position}]"

    def map_texts(self, text: str, codes: Mapping[str, int], default: int) -> str:
        """PostgreSQL's text cannot hold a NUL character."""
        return super().map_texts(text, {value: code for value, code in codes.items() if "\0" not in value}, default)

    def require_magnitude(self, magnitude: float) -> None:
        if 0 < magnitude < MIN_MAGNITUDE:
            raise self.create_error(f"squares of values near {magnitude:.1g} underflow", "fit with scale := 'standard'")

    def scale_number(self, number: str, log_unit: float, offset: float, divisor: float, limit: float) -> str:
        if not all(1 / MAX_UNIT < unit < MAX_UNIT for unit in (divisor, log_unit or 1)) or abs(offset) > MAX_UNIT:
            raise self.create_error(
                f"a column's magnitude is beyond {MAX_UNIT:g} or its inverse", "rescale that column"
            )
        format_number = self.format_number

        def standardize(value: str) -> str:
            high, low = min(offset + limit * divisor, MAX_DOUBLE), max(offset - limit * divisor, -MAX_DOUBLE)
            branches = [
                (f"NOT {self.is_finite(number)}", "NULL"),
                (f"{value} > {format_number(high)}", format_number(limit)),
                (f"{value} < {format_number(low)}", format_number(-limit)),
                (f"ABS({self.standardize(value, offset, 1)}) < {format_number(NEGLIGIBLE * divisor)}", "0"),
            ]
            return format_case(branches, self.standardize(value, offset, divisor))

        if not log_unit:
            return standardize(number)
        guards = [
            (f"ABS({number}) < {format_number(max(log_unit * 1e-300, 5e-324))}", "0"),
            (
                f"ABS({number}) > {format_number(min(log_unit * MAX_DOUBLE, MAX_DOUBLE))}",
                f"SIGN({number}) * 'inf'::float8",
            ),
        ]
        compressed = format_case(guards, self.compress(number, log_unit, True))
        return self.bind([compressed], lambda names: standardize(*names))

    def divide_by_magnitude(self, value: str, magnitude: str) -> str:
        """Compares logarithms, which neither overflow nor underflow."""
        is_negligible = f"LN(ABS({value})) < LN({magnitude}) + LN({format_double(NEGLIGIBLE)}::float8)"
        branches = [(f"{magnitude} = 0", "NULL"), (f"{value} = 0", "0"), (is_negligible, "0")]
        return format_case(branches, f"{value} / {magnitude}")

    def sum_over_baskets(self, items: str, baskets: Sequence[Sequence[str]], weights: Array, compute_term: Body) -> str:
        def compute_basket_term(columns: list[str]) -> str:
            (basket, weight), item = columns, self.create_name()
            overlap = f"(SELECT count(*) FROM unnest({items}) AS {item} WHERE {item} = ANY({basket}))"
            lengths = [f"cardinality({items})", f"cardinality({basket})"]
            return self.bind([overlap], lambda names: compute_term([*names, *lengths, weight]))

        literals = (", ".join("NULL" if "\0" in text else self.quote_text(text) for text in row) for row in baskets)
        rows = [[f"ARRAY[{row}]::text[]", str(weight)] for row, weight in zip(literals, weights.tolist(), strict=True)]
        return self.sum_over_values(rows, compute_basket_term)
