"""`to_series` against Polars, and against a list() query that sorts each id's values and does not resample."""

lazy import polars as pl

from benchmarks.harness import connect, measure_query_seconds, measure_seconds, print_table, run_benchmarks

SHAPES = [(200, 4), (5_000_000, 1000), (5_000_000, 100_000)]  # Readings and ids.
# to_series' arguments, and the step and split in Polars' notation. The readings are a minute apart.
TASKS = {
    "step inferred": ("", "1m", None),
    "hourly means": (", INTERVAL 1 HOUR", "1h", None),
    "split by hour": (", INTERVAL 1 MINUTE, split := INTERVAL 1 HOUR", "1m", "1h"),
}


def resample_in_polars(frame, step, split):
    """Averages each step, and joins the result to a complete grid, so that a missing step is null."""
    means = frame.lazy().group_by("id", pl.col("ts").dt.truncate(step)).agg(pl.col("value").mean())
    keys = ["id"]
    if split:
        keys.append("start")
        end = pl.col("start").dt.offset_by(split)
        grid = means.select("id", start=pl.col("ts").dt.truncate(split)).unique()
        grid = grid.with_columns(ts=pl.datetime_ranges("start", end, step, closed="left"))
    else:
        grid = means.group_by("id").agg(start=pl.col("ts").min(), end=pl.col("ts").max())
        grid = grid.select("id", ts=pl.datetime_ranges("start", "end", step))
    joined = grid.explode("ts").join(means, ["id", "ts"], "left", maintain_order="left")
    return joined.group_by(keys).agg("value").sort(keys).collect()


def benchmark_to_series():
    con = connect()

    def measure_rows():
        for row_count, id_count in SHAPES:
            con.execute(f"""CREATE OR REPLACE TABLE readings AS
                SELECT i % {id_count} AS id, TIMESTAMP '2026-01-01' + to_minutes(i // {id_count}) AS ts, sin(i) AS value
                FROM range({row_count}) _(i) WHERE hash(i) % 50 > 0""")
            frame = pl.from_arrow(con.table("readings").to_arrow_table())
            list_seconds = measure_query_seconds(con, "SELECT id, list(value ORDER BY ts) FROM readings GROUP BY id", 2)
            for task, (arguments, step, split) in TASKS.items():
                query = f"SELECT series FROM to_series('readings', 'id', 'ts', 'value'{arguments})"
                actual = pl.from_arrow(con.sql(query).to_arrow_table())["series"].explode()
                expected = resample_in_polars(frame, step, split)["value"].explode()
                assert actual.is_null().equals(expected.is_null()) and (actual - expected).abs().max() < 1e-12
                own_seconds = measure_query_seconds(con, query, 2, warm_up=False)
                polars_seconds = measure_seconds(lambda: resample_in_polars(frame, step, split), 2, warm_up=False)  # noqa: B023
                yield (
                    f"{row_count:,}",
                    f"{id_count:,}",
                    task,
                    *(1e3 * s for s in (own_seconds, polars_seconds, list_seconds)),
                )

    print_table(["Readings", "Ids", "Task", "to_series, ms", "Polars, ms", "list(), ms"], measure_rows())


if __name__ == "__main__":
    run_benchmarks(benchmark_to_series)
