"""DuckDB's expressions use lambdas, because it plans a correlated subquery as a slow join that reorders rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from duckclust.core import Array
from duckclust.models.export.writer import Body, SqlWriter, TypeKind, Vector

_TYPE_PATTERNS = {
    "number": r"[A-Z]*INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL.*|BOOLEAN",
    "time": "DATE|TIMESTAMP.*",
    "interval": "INTERVAL",
}


class _ListVector(Vector):
    """Constants of the cluster that a lambda is applied to."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getitem__(self, index: int) -> str:
        return self.look_up(str(index + 1))

    def look_up(self, position: str) -> str:
        return f"{self.name}[{position}]"

    def multiply(self, factors: Sequence[str]) -> str:
        return f"list_dot_product({self.name}, {format_list(factors)})"


class DuckdbWriter(SqlWriter):
    def quote_text(self, text: str) -> str:
        return " || chr(0) || ".join(map(super().quote_text, text.split("\0")))

    def format_numbers(self, values: Array) -> str:
        return format_list(self.format_number(value).strip("()") for value in values.tolist())

    def cast_number(self, value: str) -> str:
        # The cast of a wide DECIMAL is not correctly rounded, unlike that of its text. The cast of text accepts 1_000.
        is_binary = f"typeof({value}) IN ('DOUBLE', 'FLOAT', 'INTEGER', 'BIGINT', 'BOOLEAN')"
        text = f"replace(replace({self.cast_text(value)}, '_', 'x'), '+-', 'x')"
        return f"if({is_binary}, TRY_CAST({value} AS DOUBLE), TRY_CAST({text} AS DOUBLE))"

    def cast_category_number(self, column: str) -> str:
        return (
            f"if(typeof({column}) = 'FLOAT', TRY_CAST({self.cast_text(column)} AS DOUBLE), {self.cast_number(column)})"
        )

    def cast_text(self, value: str) -> str:
        return f"{value}::VARCHAR"

    def read_microseconds(self, column: str, is_temporal: bool) -> str:
        if is_temporal:
            return f"epoch_us({column})"
        zoned, local = (f"epoch_us(TRY_CAST({column} AS {name}))" for name in ("TIMESTAMPTZ", "TIMESTAMP"))
        return f"if(typeof({column}) = 'TIMESTAMP WITH TIME ZONE', {zoned}, {local})"

    def read_days(self, column: str) -> str:
        """A DATE can exceed the range of microseconds."""
        return f"if(typeof({column}) = 'DATE', epoch({column}) / 86400e0, {super().read_days(column)})"

    def has_type(self, column: str, kind: TypeKind) -> str:
        return f"regexp_full_match(typeof({column}), '{_TYPE_PATTERNS[kind]}')"

    def cast_numbers(self, column: str, width: int) -> str:
        """Returns a list of doubles, or NULL if it has another length."""
        return f"CASE WHEN len({column}) = {width} THEN {self.transform(column, self.cast_number)} END"

    def read_list(self, column: str, width: int) -> Iterable[str]:
        first, *others = (self.cast_number(f"{column}[{position}]") for position in range(1, width + 1))
        return [f"CASE WHEN len({column}) = {width} THEN {first} END", *others]

    def read_items(self, column: str) -> str:
        def format_item(item: str) -> str:
            text = self.cast_text(item)
            number = rf"regexp_replace({text}, '(?:\.0+|(\.\d*[1-9])0+)$', '\1')"
            is_number = self.has_type(item, "number")
            is_finite = self.is_finite(f"TRY_CAST({item} AS DOUBLE)")
            return f"encode(CASE WHEN NOT {is_number} THEN {text} WHEN {is_finite} THEN {number} END)"

        return f"list_distinct(coalesce({self.transform(column, format_item)}, []))"

    def is_finite(self, number: str) -> str:
        return f"isfinite({number})"

    def count_true(self, condition: str) -> str:
        return f"({condition})::INTEGER"

    def _format_blobs(self, texts: Iterable[str]) -> str:
        """No collation applies to bytes."""
        return format_list(f"encode({self.quote_text(text)})" for text in texts)

    def _map_keys(self, key: str, keys: str, codes: Iterable[int], default: int) -> str:
        """A CASE would evaluate `key` again for each branch."""
        return f"coalesce({format_list(map(str, codes))}[list_position({keys}, {key})], {default})"

    def map_texts(self, text: str, codes: Mapping[str, int], default: int) -> str:
        return self._map_keys(f"encode({text})", self._format_blobs(codes), codes.values(), default)

    def map_numbers(self, number: str, codes: Mapping[float, int], default: int) -> str:
        return self._map_keys(number, format_list(map(self.format_number, codes)), codes.values(), default)

    def transform(self, values: str, body: Callable[[str], str]) -> str:
        name = self.create_name()
        return f"list_transform({values}, lambda {name}: {body(name)})"

    def bind_value(self, value: str, body: Callable[[str], str]) -> str:
        return f"{self.transform(f'[{value}]', body)}[1]"

    def bind(self, values: Iterable[str], body: Body) -> str:
        parts = self.collect(values)
        if len(parts) == 1:
            return self.bind_value(parts[0], lambda name: body([name]))
        return self.bind_value(format_struct(parts), lambda name: body(get_fields(name, len(parts))))

    def bind_doubles(self, values: Iterable[str], body: Body) -> str:
        """Uses a list, because the time to bind a struct's fields is quadratic in their number."""
        parts = self.collect(values)
        return self.bind_value(format_list(parts), lambda name: body(get_elements(name, len(parts))))

    def select_list_min(self, costs: str, clusters: Sequence[int | None]) -> str:
        position = self.bind_value(costs, lambda name: f"list_position({name}, list_min({name}))")
        if list(clusters) == list(range(1, len(clusters) + 1)):
            return position
        return f"{format_list(str(cluster or 'NULL') for cluster in clusters)}[{position}]"

    def select_min(self, costs: Iterable[str], clusters: Sequence[int | None]) -> str:
        return self.select_list_min(format_list(self.collect(costs)), clusters)

    def select_cheapest(
        self, tables: Sequence[Array], compute_cost: Callable[[list[Vector]], str], clusters: Sequence[int]
    ) -> str:
        """Writes the cost once, as a lambda over the clusters: each node of an expression costs a 16 KB vector."""
        self.require_parameter_count(sum(table.size for table in tables))
        rows = (format_struct(self.format_numbers(table[index]) for table in tables) for index in range(len(clusters)))
        costs = self.transform(
            format_list(rows), lambda name: compute_cost([*map(_ListVector, get_fields(name, len(tables)))])
        )
        return self.select_list_min(costs, clusters)

    def sum_over_rows(self, table: Array, compute_term: Body) -> str:
        rows = format_list(format_list(map(str, row)) for row in table.tolist())
        return f"list_sum({self.transform(rows, lambda row: compute_term(get_elements(row, table.shape[1])))})"

    def sum_over_baskets(self, items: str, baskets: Sequence[Sequence[str]], weights: Array, compute_term: Body) -> str:
        def compute_basket_term(name: str) -> str:
            basket, weight = get_fields(name, 2)
            overlap = f"len(list_intersect({items}, {basket}))"
            return self.bind([overlap], lambda names: compute_term([*names, f"len({items})", f"len({basket})", weight]))

        pairs = zip(map(self._format_blobs, baskets), map(str, weights.tolist()), strict=True)
        return f"list_sum({self.transform(format_list(self.collect(map(format_struct, pairs))), compute_basket_term)})"


def format_list(values: Iterable[str]) -> str:
    return f"[{', '.join(values)}]"


def format_struct(values: Iterable[str]) -> str:
    return f"{{{', '.join(f"'v{index}': {value}" for index, value in enumerate(values, 1))}}}"


def get_fields(struct: str, field_count: int) -> list[str]:
    return [f"{struct}.v{index}" for index in range(1, field_count + 1)]


def get_elements(values: str, length: int) -> list[str]:
    return [f"{values}[{position}]" for position in range(1, length + 1)]
