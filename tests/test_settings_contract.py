"""No function's result depends on a DuckDB setting. Every setting in DuckDB's catalog is varied or exempted here."""

import io

import duckdb
import matplotlib.pyplot as plt
import pytest

import duckclust
from duckclust import plot
from duckclust.udf import registration
from tests.calls import CALLS, build_call_sql, create_call_tables
from tests.support import OFFLINE, connect, fetch_rows

# The settings of one run are compatible. The values are SQL expressions.
RUNS = {
    "semantics": {
        "default_order": "'DESC'",
        "default_null_order": "'NULLS_FIRST'",
        "default_collation": "'nocase.noaccent'",
        "preserve_identifier_case": "'uppercase'",
        "integer_division": "true",
        "ieee_floating_point_ops": "false",
        "disable_timestamptz_casts": "true",
        "dialect_compatibility_mode": "'spark'",
        "scalar_subquery_error_on_multiple_rows": "false",
        "order_by_non_integer_literal": "true",
        "errors_as_json": "true",
        "TimeZone": "'Pacific/Chatham'",
        "Calendar": "'japanese'",
        "search_path": "'other,main'",
        "show_behavior": "'setting'",
        "regex_match_operator_semantics": "'full'",
        "python_enable_replacements": "false",
        "lambda_syntax": "'DISABLE_SINGLE_ARROW'",
        "table_function_identifier_conversion": "'DISABLE_IMPLICIT_STRING'",
    },
    "execution": {
        "default_collation": "'de'",
        "default_null_order": "'NULLS_FIRST_ON_ASC_LAST_ON_DESC'",
        "preserve_identifier_case": "'lowercase'",
        "preserve_insertion_order": "false",
        "threads": "3",
        "disabled_optimizers": "'filter_pushdown,statistics_propagation,cte_inlining,common_subplan,join_order'",
        "approximate_join_order_threshold": "2",
        "asof_loop_join_threshold": "0",
        "dynamic_or_filter_threshold": "0",
        "late_materialization_max_rows": "100000",
        "merge_join_threshold": "0",
        "nested_loop_join_threshold": "0",
        "ordered_aggregate_threshold": "1",
        "perfect_ht_threshold": "0",
        "pivot_filter_threshold": "0",
        "prefer_range_joins": "true",
        "scheduler_process_partial": "true",
        "enable_fsst_vectors": "true",
        "enable_macro_dependencies": "true",
        "enable_view_dependencies": "true",
        "immediate_transaction_mode": "true",
        "python_scan_all_frames": "true",
        "arrow_output_version": "'1.5'",
        "arrow_large_buffer_size": "true",
        "arrow_lossless_conversion": "true",
        "arrow_output_list_view": "true",
        "produce_arrow_string_view": "true",
        "error_on_division_by_zero": "false",
        "old_implicit_casting": "true",
        "delim_join_as_cte": "false",
        "legacy_disable_null_type": "true",
    },
    "unoptimized": {"enable_optimizer": "false", "enable_logging": "true", "warnings_as_errors": "true"},
}
# Names are listed in full, so that a new setting matches nothing.
IRRELEVANT_SETTINGS = {
    "alias of a varied setting": "null_order schema worker_threads",
    "extensions": """active_grammar_extensions allow_community_extensions allow_extension_repositories
        allow_extensions_metadata_mismatch allow_parser_override_extension allow_unsigned_extensions
        autoinstall_extension_repository autoinstall_known_extensions autoload_known_extensions current_dialect
        custom_extension_repository extension_directories extension_directory extension_repository_directory""",
    "network": """custom_user_agent duckdb_api enable_http_metadata_cache http_client_pool_capacity http_proxy
        http_proxy_password http_proxy_username http_retry_quota_throttled http_retry_throttled_wait_ms""",
    "access control": """access_mode allow_persistent_secrets allow_unredacted_secrets allowed_configs
        allowed_directories allowed_paths default_secret_storage disabled_filesystems enable_external_access
        lock_configuration password secret_directory user username""",
    "file I/O": """async_threads binary_as_string cache_local_files disable_parquet_prefetching
        enable_external_file_cache enable_geoparquet_conversion enable_object_cache
        external_file_cache_local_max_block_size external_file_cache_remote_max_block_size
        external_file_cache_remote_min_block_size external_file_cache_request_sizing external_file_cache_spill
        file_search_path home_directory parquet_can_have_nan parquet_metadata_cache parquet_prefetch_column_gap
        parquet_use_page_index partitioned_write_flush_threshold partitioned_write_max_open_files
        prefetch_all_parquet_files read_ahead_depth storage_block_prefetch validate_external_file_cache""",
    "storage": """auto_checkpoint_skip_wal_threshold checkpoint_on_detach checkpoint_threshold
        debug_checkpoint_scan_sleep_ms default_block_size disabled_compression_methods enable_optimistic_write
        experimental_metadata_reuse force_column_metadata_reuse force_compression fsync_mode
        geometry_minimum_shredding_size index_scan_max_count index_scan_percentage initial_column_segment_size
        max_vacuum_tasks storage_compatibility_version temp_directory temp_file_encryption vacuum_rebuild_indexes
        variant_minimum_shredding_size wal_autocheckpoint wal_autocheckpoint_entries write_buffer_row_group_count
        write_buffer_row_group_memory_limit zstd_min_string_length""",
    "logging and profiling": """disabled_log_types enable_profiling enable_progress_bar enable_progress_bar_print
        enabled_log_types explain_output legacy_metrics_format log_query_path logging_level logging_mode logging_sink
        logging_storage profile_output profiling_coverage profiling_mode profiling_output profiling_renderer_settings
        progress_bar_time redact_http_logs tracked_metrics""",
    "resources and limits": """allocator_background_threads allocator_bulk_deallocation_flush_threshold
        allocator_flush_threshold block_allocator_memory external_threads max_execution_time max_expression_depth
        max_memory max_streaming_buffer_size max_temp_directory_size memory_limit operator_memory_limit pin_threads
        pivot_limit standard_vector_size streaming_buffer_size""",
    "applies after an error": """catalog_error_max_schemas current_transaction_invalidation_policy
        default_transaction_invalidation_policy disable_database_invalidation""",
    "how DuckDB reads or writes other formats": "ignore_unknown_crs json_geometry_format pandas_analyze_sample",
}
# Text that a collation would merge, ties, NULLs and zero divisors, which the demo tables lack.
CREATE_EDGE_CASES = """
    CREATE TABLE edge_cases AS
    SELECT i, ['a', 'A', 'á', 'B', NULL][i % 5 + 1] AS label, ['e', 'E', 'é'][i % 3 + 1] AS "é", (i % 7)::DOUBLE AS e,
           NULL::INTEGER AS missing, if(i % 5 = 0, NULL, [i % 2, 1]) AS pair,
           ['a', 'A', 'á'][i % 3 + 1] || i // 3 AS name,
           make_timestamptz(1775000000000000 + i * 36000000000) AS instant
    FROM range(60) _(i)"""
QUERIES = {name: build_call_sql(name) for name in CALLS} | {
    "read_ucr": "FROM read_ucr(getvariable('ucr_path'))",
    "cluster_profile of edge cases": "FROM cluster_profile('edge_cases', ['é', 'e', 'missing', 'pair'], 'label', 2)",
    "to_series of text ids": "FROM to_series('edge_cases', ['label', 'é'], 'i', 'e')",
    "to_series of instants": """SELECT label, epoch_us(start_time), series
        FROM to_series('edge_cases', 'label', 'instant', 'e', INTERVAL 15 MINUTE)""",
    "subspace_search of ties": """WITH built AS (FROM subspace_index('edge_cases', 'name', ['e']))
        SELECT i, rank, neighbor_id FROM subspace_search('edge_cases', 'built', 3)""",
    "clustream_fit of instants": """SELECT epoch_us(period_start), n, center
        FROM clustream_fit('edge_cases', 'instant', ['e'], tick := INTERVAL 15 MINUTE)""",
    "categorical_fit of edge cases": "FROM categorical_fit('edge_cases', ['label', 'é'], 2)",
    "rand_index of edge cases": """SELECT rand_index(label, "é"), purity(label, "é") FROM edge_cases""",
}
PLOTS = {
    "series": ("trace", "shapes", 3),
    "shapelet": ("trace", "shapelets"),
    "stream": ("snapshots", 3),
    "trajectories": ("fuzzy",),
    "boxes": ("items", "boxes"),
    "profile": ("labelled",),
}


def create_tables(con, ucr_path):
    create_call_tables(con)
    con.execute(f"{CREATE_EDGE_CASES}; CREATE SCHEMA IF NOT EXISTS other")
    con.execute("SET VARIABLE ucr_path = ?", [str(ucr_path)])


def apply_settings(con, settings):
    for name, value in settings.items():
        con.execute(f"SET {name} = {value}")


def fetch_result(con, name, is_ordered=True):
    """Returns the column names and the rows of a query as text, in which NaN equals NaN, or else its error."""
    try:
        rows = list(map(repr, fetch_rows(con, QUERIES[name])))
    except duckdb.Error as error:
        return str(error)
    # DuckDB derives the names of a SELECT list from its text.
    columns = [column[0] for column in con.description] if QUERIES[name].startswith("FROM") else None
    return columns, rows if is_ordered else sorted(rows)


@pytest.fixture(scope="module")
def ucr_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ucr") / "series.tsv"
    path.write_text("a\t1\t2\t3\nA\t4\tNaN\t5\tNaN\n2.0\tNaN\n")
    return path


@pytest.fixture(scope="module")
def expected_results(ucr_path):
    with connect() as con:
        create_tables(con, ucr_path)
        return {name: fetch_result(con, name) for name in QUERIES}


def assert_results_equal(con, expected_results, is_ordered=True):
    differences = {}
    for name, (columns, rows) in expected_results.items():
        if (result := fetch_result(con, name, is_ordered)) != (columns, rows if is_ordered else sorted(rows)):
            differences[name] = str(result)[:300]
    assert not differences, "\n".join(f"{name}: {result}" for name, result in differences.items())


def test_every_setting_is_varied_or_exempt():
    with duckdb.connect(config=OFFLINE) as con:
        catalog = {name for (name,) in fetch_rows(con, "SELECT name FROM duckdb_settings(deprecated := true)")}
    varied = {*settings for settings in RUNS.values()}
    exempt = {*names.split() for names in IRRELEVANT_SETTINGS.values()}
    assert catalog - varied - exempt == set()
    assert not varied & exempt


@pytest.mark.parametrize("run", RUNS)
def test_results_are_independent_of_settings(run, ucr_path, expected_results):
    with connect() as con:
        create_tables(con, ucr_path)
        apply_settings(con, RUNS[run])
        assert_results_equal(con, expected_results, is_ordered=run == "semantics")


@pytest.mark.parametrize("macro_catalog", ["system", "temp"])
def test_results_are_independent_of_settings_at_registration(macro_catalog, monkeypatch, ucr_path, expected_results):
    if macro_catalog == "temp":  # The path of a database that was opened before the import.
        monkeypatch.setattr(registration, "create_system_macros", lambda _: False)
    with duckdb.connect(config=OFFLINE) as con:
        con.execute("CREATE SCHEMA other")
        apply_settings(con, RUNS["semantics"])
        duckclust.register(con)
        # The tables' own column names must not be folded.
        con.execute("SET preserve_identifier_case = 'preserve_case'")
        create_tables(con, ucr_path)
        assert_results_equal(con, expected_results)


def render_plot(con, name):
    figure = getattr(plot, name)(con, *PLOTS[name])
    figure.set_layout_engine("none")
    figure.savefig(pixels := io.BytesIO(), format="raw", dpi=30)
    plt.close(figure)
    return pixels.getvalue()


def test_plots_are_independent_of_settings(ucr_path):
    with connect() as con:
        create_tables(con, ucr_path)
        expected = {name: render_plot(con, name) for name in PLOTS}
        apply_settings(con, RUNS["semantics"])
        assert [name for name in PLOTS if render_plot(con, name) != expected[name]] == []
