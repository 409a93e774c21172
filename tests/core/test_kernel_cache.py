"""The kernel cache after an upgrade or a disk fault. Each test runs new processes on a copy of `duckclust.core`."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

KERNEL_IMPORT = "from duckclust.core.jit import kernel\n"
PRINT_RESULT_AND_CACHE_HITS = "from duckclust.caller import call; print(call(), sum(call.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    package_directory = tmp_path / "duckclust"
    shutil.copytree(ROOT / "duckclust/core", package_directory / "core", ignore=shutil.ignore_patterns("__pycache__"))
    (package_directory / "__init__.py").touch()
    (package_directory / "caller.py").write_text(
        f"{KERNEL_IMPORT}from duckclust.callee import get_release\n@kernel\ndef call(): return get_release()\n"
    )
    write_callee(package_directory, release=1)
    return package_directory


def write_callee(package, release):
    (package / "callee.py").write_text(f"{KERNEL_IMPORT}@kernel\ndef get_release(): return {release}\n")


def run_script(package, script=PRINT_RESULT_AND_CACHE_HITS):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(package.parent / "cache"), "PYTHONPATH": str(package.parent)}
    process = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_cache_is_used_until_a_callee_in_another_file_changes(package):
    assert [run_script(package), run_script(package)] == ["1 0", "1 1"]
    write_callee(package, release=2)
    assert run_script(package) == "2 0"


def test_renamed_argument_class_is_recompiled(package):
    for class_name in ("OldName", "NewName"):
        (package / "example.py").write_text(
            f"from typing import NamedTuple\n{KERNEL_IMPORT}class {class_name}(NamedTuple):\n    value: int\n"
            "@kernel\ndef get_value(record): return record.value\n"
        )
        assert run_script(package, f"from duckclust.example import *; print(get_value({class_name}(7)))") == "7"


def test_truncated_files_are_recompiled_and_replaced(package):
    run_script(package)
    [path] = (package.parent / "cache").rglob("*.nbc")
    for size in (-100, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert [run_script(package), run_script(package)] == ["1 0", "1 1"]


def test_cached_kernel_allocates_without_importing_numba_implementations(package):
    (package / "example.py").write_text(
        f"import numpy as np\n{KERNEL_IMPORT}@kernel\ndef create_zeros(size): return np.zeros(size)\n"
    )
    script = "import sys; from duckclust.example import *; print(create_zeros(2), 'numba.np.arrayobj' in sys.modules)"
    assert [run_script(package, script), run_script(package, script)] == ["[0. 0.] True", "[0. 0.] False"]


def test_compiling_leaves_numba_and_the_garbage_collector_unchanged(package):
    script = (
        "import gc, numba; from duckclust.caller import call; call()\n"
        "print(numba.cfunc('int64()')(lambda: call() + 1).ctypes(), gc.isenabled())"
    )
    assert run_script(package, script) == "2 True"


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_full_disk_during_an_upgrade_never_runs_old_code(package):
    run_script(package)
    write_callee(package, release=2)
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))\n"
    assert run_script(package, limit_file_size + PRINT_RESULT_AND_CACHE_HITS) == "2 0"
    assert run_script(package) == "2 0"
    assert not list((package.parent / "cache").rglob("*.tmp"))


@pytest.mark.parametrize("change", ["import sys; sys.version += '+'", "import os; os.environ['NUMBA_OPT'] = '0'"])
def test_another_interpreter_or_optimization_level_recompiles(package, change):
    assert [run_script(package, f"{change}; {PRINT_RESULT_AND_CACHE_HITS}"), run_script(package)] == ["1 0", "1 0"]


def test_kernel_compiles_while_the_users_jit_is_disabled(package, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    (package / "example.py").write_text(
        f"import numpy as np\n{KERNEL_IMPORT}@kernel\ndef create_zeros(size): return np.zeros(size)\n"
    )
    script = "import numba; from duckclust.example import *; print(create_zeros(2), numba.config.DISABLE_JIT)"
    assert run_script(package, script) == "[0. 0.] 1"
