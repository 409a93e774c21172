"""The disk cache of compiled kernels.

numba's own cache is keyed by the kernel's file alone, so it misses a change to a callee in another file. It also
unpickles its index before it checks freshness, which raises after a class is renamed. This cache has no index: each
signature has one file, which starts with a digest of the package's source.
"""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, config, serialize
from numba.core.runtime import rtsys

_PACKAGE_DIRECTORY = Path(__file__).parent.parent


@cache
def hash_package_source() -> bytes:
    """Returns a digest of every Python file in the package, and of the interpreter, the compiler and its options."""
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((versions, config.BOUNDSCHECK, config.OPT, config.LOOP_VECTORIZE)).encode())
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.relative_to(_PACKAGE_DIRECTORY).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.digest()


def _hash_repr(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def rename_closure(function: Callable[..., Any], *specialization: Any) -> None:
    """Gives a closure a name of its own, which identifies its cache file and its symbol. Call it before compiling."""
    function.__name__ = function.__qualname__ = f"{function.__name__}_{_hash_repr(specialization)}"


class _KernelFiles:
    """Replaces numba's `IndexDataCacheFile`. A file holds the source digest, the payload's digest and the payload."""

    def __init__(self, directory: str, kernel_name: str) -> None:
        self.directory, self.kernel_name = Path(directory), kernel_name
        # Hashed at import, so that an upgrade under a running process cannot store old code with the new digest.
        self.source_digest = hash_package_source()

    def _get_path(self, key: Any) -> Path:
        return self.directory / f"{self.kernel_name}.{_hash_repr(key)}.nbc"

    def _create_header(self, payload: bytes) -> bytes:
        return self.source_digest + hashlib.sha256(payload).digest()

    def load(self, key: Any) -> Any:
        """Returns None if the file is missing, stale or truncated."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        header_size = 2 * len(self.source_digest)
        if content[:header_size] != self._create_header(payload := content[header_size:]):
            return None
        stored_key, compiled = pickle.loads(payload)
        return compiled if stored_key == key else None

    def save(self, key: Any, compiled: Any) -> None:
        path, payload = self._get_path(key), serialize.dumps((key, compiled))
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary_path.write_bytes(self._create_header(payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


class _KernelCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _KernelFiles(self.cache_path, f"{function.__module__}.{function.__name__}")

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba would add a hash of the closure's values, which differs in each process.
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # numba would first import all its implementations, which only compiling needs.
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # After a failed write, the next process compiles again.
            super().save_overload(signature, compiled)


def enable_disk_cache(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Makes a numba dispatcher cache its compilations of `function`, if some cache directory is writable."""
    with suppress(RuntimeError):  # numba found no writable directory.
        dispatcher._cache = _KernelCache(function)
