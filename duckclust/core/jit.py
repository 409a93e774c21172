"""The decorators that compile kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba.core import registry, types

from duckclust.core.compiler import KernelCompiler
from duckclust.core.kernel_cache import enable_disk_cache


class _KernelDispatcher(registry.CPUDispatcher):
    """Serves calls from Python. Other kernels call a second dispatcher, which compiles no wrapper."""

    @cached_property
    def _callee(self) -> Any:
        options = {**self.targetoptions, "no_cpython_wrapper": True}
        return registry.CPUDispatcher(self.py_func, targetoptions=options, pipeline_class=KernelCompiler)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._callee)


@dataclass
class _KernelDecorator:
    """Compiles a function on its first call with each signature, and caches the result on disk."""

    options: dict[str, Any]

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        options = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **self.options}
        dispatcher = _KernelDispatcher(function, targetoptions=options, pipeline_class=KernelCompiler)
        enable_disk_cache(dispatcher, function)
        return dispatcher


# Kernels are serial: numba's own threads abort the process when two queries overlap. Use `parallel_map`.
# NaN and infinity mark missing values, so no fast-math flag may assume that values are finite.
kernel = _KernelDecorator({"fastmath": {"contract"}})
# Has no reference counting, and so cannot allocate: for small functions in hot loops, and quicker to compile.
nonallocating_kernel = _KernelDecorator({"fastmath": {"contract"}, "_nrt": False})
# A non-allocating kernel that is inlined into its callers. Python cannot call it.
inline_kernel = _KernelDecorator({**nonallocating_kernel.options, "forceinline": True, "no_cpython_wrapper": True})
# May reorder floating-point sums, which vectorizes a reduction.
reduction_kernel = _KernelDecorator({"fastmath": {"contract", "reassoc", "nsz"}})

# numba specializes a kernel for each literal that another kernel passes to it, unless this cast hides the literal.
to_runtime_int: Any = np.intp
