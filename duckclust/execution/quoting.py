"""Quotes users' names and texts for DuckDB."""

from functools import lru_cache

lazy from sqlglot import exp

MAX_CACHED_TEXTS = 1024  # The rules of a model repeat few names and values, and sqlglot is slow to quote one.


@lru_cache(MAX_CACHED_TEXTS)
def quote_name(name: str) -> str:
    return exp.to_identifier(name, quoted=True).sql("duckdb")


@lru_cache(MAX_CACHED_TEXTS)
def quote_text(text: str) -> str:
    return exp.Literal.string(text).sql("duckdb")
