"""Splits a line of a delimited, .ts or ARFF file into its label and its channels, which are comma-separated text."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from duckclust.core import InputError

type Record = tuple[str | None, list[str]]
type LineParser = Callable[[str], Record]

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# Commas and white space separate tokens. A stray quote is a token too, so that it is reported.
_ARFF_TOKEN = re.compile(rf"""{_QUOTED}|%.*|[{{}}]|[^\s,{{}}%'"]+|['"]""")
_ARFF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_PLAIN_ARFF_VALUES = re.compile(r"""[^\s{}%'"]*""")
_NUMERIC_ARFF_TYPES = ("numeric", "real", "integer")
_LABEL_NAMES = ("class", "classattribute", "target", "label")
_TS_PAIR = re.compile(r"\([^()]*,([^(),]*)\)")


def parse_delimited_line(line: str) -> Record:
    """If the delimiter is a tab or a semicolon, a comma is a decimal separator."""
    line = line.replace('"', "")
    if not (delimiter := next((delimiter for delimiter in "\t;," if delimiter in line), None)):
        line, delimiter = ",".join(line.split()), ","
    label, has_values, values = line.partition(delimiter)
    if delimiter != ",":
        values = values.replace(",", ".").replace(delimiter, ",")
        label = re.sub(r"(?<=\d),(?=\d)", ".", label) if "," in label else label
    if not has_values or (not values.strip(", ") and re.search(r"[^-+.\deE\s]", label)):
        raise InputError(f'has a label and no values: "{label[:40]}"')
    return label.strip(), [values]


def _parse_ts_line(has_label: bool, has_timestamps: bool, line: str) -> Record:
    # The pairs go first, because a timestamp contains colons.
    channels = (_TS_PAIR.sub(r"\1", line) if has_timestamps else line).replace('"', "").split(":")
    if not has_label:
        return None, channels
    if len(channels) < 2:
        raise InputError("has no label, although the header declares one")
    label = channels.pop().strip()
    return None if label == "?" else label, channels


def _tokenize_arff(line: str) -> list[str]:
    """Tokens keep their quotes, since '?' is text and ? is a missing value."""
    head, _, tail = line.rpartition(",")
    if head and ",," not in head and head[0] != "," != head[-1] and _PLAIN_ARFF_VALUES.fullmatch(head):
        tokens = head.split(",") + _ARFF_TOKEN.findall(tail)  # The usual line, five times as fast.
    else:
        tokens = _ARFF_TOKEN.findall(line)
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _unquote_arff(token: str) -> str:
    if token[0] not in "'\"":
        return token
    if len(token) == 1:
        raise InputError("has a quote that is not closed")
    return re.sub(r"\\(.)", lambda match: _ARFF_ESCAPES.get(match[1], match[1]), token[1:-1])


class _Attribute(NamedTuple):
    name: str
    type: str  # In lower case, and "{" if nominal.
    sparse_default: str  # The value that a sparse line omits.


def _parse_arff_attributes(header: Sequence[str]) -> list[_Attribute]:
    """Returns the top-level attributes."""
    attributes, depth = [], 0
    for keyword, *tokens in filter(None, map(_tokenize_arff, header)):
        if keyword.lower() == "@end":
            depth -= 1
        elif keyword.lower() == "@attribute":
            if len(tokens) < 2:
                raise InputError(f"has an attribute without a type: {' '.join([keyword, *tokens])[:60]}")
            arff_type = tokens[1].lower()
            default = tokens[2] if arff_type == "{" and tokens[2:] else "0" if arff_type in _NUMERIC_ARFF_TYPES else "?"
            if not depth:
                attributes.append(_Attribute(_unquote_arff(tokens[0]).lower(), arff_type, default))
            depth += arff_type == "relational"
    return attributes


class _ArffParser:
    """A series is the numeric attributes other than the label, or has a channel for each row of a relational one."""

    def __init__(self, header: Sequence[str]) -> None:
        self.attributes = attributes = _parse_arff_attributes(header)
        # ARFF marks no class. By convention it is the last attribute, unless a name or a nominal type points elsewhere.
        self.label_index = max(
            (index for index, attribute in enumerate(attributes) if attribute.type != "relational"),
            key=lambda index: (attributes[index].name in _LABEL_NAMES, attributes[index].type == "{", index),
            default=None,
        )
        others = {index: attribute.type for index, attribute in enumerate(attributes) if index != self.label_index}
        self.relational_indices = [index for index, arff_type in others.items() if arff_type == "relational"]
        self.numeric_indices = [index for index, arff_type in others.items() if arff_type in _NUMERIC_ARFF_TYPES]
        if not self.relational_indices and not self.numeric_indices:
            raise InputError("has no numeric or relational attribute besides the label")

    def __call__(self, line: str) -> Record:
        tokens = _tokenize_arff(line)
        if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
            tokens = tokens[:-3]  # An instance's weight.
        if tokens[:1] == ["{"]:
            tokens = self._expand_sparse(tokens)
        if len(tokens) != len(self.attributes):
            raise InputError(f"has {len(tokens)} values, but the header declares {len(self.attributes)} attributes")
        label = "?" if self.label_index is None else tokens[self.label_index]
        rows = [row for index in self.relational_indices for row in _unquote_arff(tokens[index]).splitlines()]
        channels = [",".join(_tokenize_arff(row)) for row in rows]
        if not self.relational_indices:
            channels = [",".join(map(tokens.__getitem__, self.numeric_indices))]
        return None if label == "?" else _unquote_arff(label), [re.sub("['\"]", "", channel) for channel in channels]

    def _expand_sparse(self, tokens: list[str]) -> list[str]:
        values = [attribute.sparse_default for attribute in self.attributes]
        if tokens[-1] != "}" or len(tokens) % 2:
            raise InputError("is a sparse instance that does not consist of pairs of index and value in braces")
        for index, value in zip(tokens[1:-1:2], tokens[2:-1:2], strict=True):
            if not index.isdecimal() or int(index) >= len(values):
                raise InputError(f'has the sparse index "{index[:40]}", but the attributes are 0 to {len(values) - 1}')
            values[int(index)] = value
        return values


def create_line_parser(header: Sequence[str]) -> LineParser:
    """`header` is the lines that start with @."""
    text = "\n".join(header).lower()
    if not re.search(r"(?m)^@data\b", text):
        raise InputError("has a header, but no @data line")
    if re.search(r"(?m)^@attribute\b", text):
        return _ArffParser(header)
    has_label = bool(re.search(r"(?m)^@(class|target)label\s+true", text))
    return partial(_parse_ts_line, has_label, bool(re.search(r"(?m)^@timestamps\s+true", text)))
