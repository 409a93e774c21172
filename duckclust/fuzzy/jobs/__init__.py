"""The jobs behind `sql/fuzzy.sql`."""
