"""The jobs behind `sql/streams.sql`."""
