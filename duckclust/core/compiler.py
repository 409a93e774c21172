"""A numba pipeline that optimizes a kernel, and generates its machine code, once.

numba does both for every function that a kernel calls, its own `np.empty` included, and again for each caller, into
which it links the callee's IR. Here only a function that Python calls gets machine code.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import codegen, compiler, config
from numba.core.compiler_lock import global_compiler_lock


class _UnusedEnvironments:
    """Stands in for the code generator of a library without machine code, which has no variable to set."""

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _KernelLibrary(codegen.JITCodeLibrary):
    """Remains IR for its callers to link, unless it has a wrapper through which Python calls it."""

    _has_wrapper = False

    @property
    def codegen(self) -> Any:
        return _UnusedEnvironments() if self._finalized and not self._has_wrapper else self._codegen

    def add_ir_module(self, ir_module: Any) -> None:
        if ir_module.name == "wrapper":
            self._has_wrapper = True
            for function in ir_module.functions:  # Unboxing is a series of calls, which optimizing does not shorten.
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        if ir_module.name != "cfunc_wrapper":
            super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        """Unlike numba, builds no pass manager for a function that is only declared."""
        ll_module.data_layout = self._codegen._data_layout
        for function in ll_module.functions:
            if not function.is_declaration and ll_module.name != "wrapper":
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)

    def _optimize_final_module(self) -> None:
        if self._has_wrapper:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._has_wrapper:
            return super()._finalize_final_module()
        for variable in self._final_module.global_variables:
            if variable.name.startswith("_ZN08NumbaEnv"):  # Loading a caller that kept it would import its module.
                variable.linkage = "linkonce_odr"
        self._finalized = True


@contextmanager
def force_jit() -> Iterator[None]:
    """Suspends NUMBA_DISABLE_JIT, which is meant for the user's functions: intrinsics cannot run in the interpreter."""
    with global_compiler_lock, ExitStack() as stack:
        stack.callback(setattr, config, "DISABLE_JIT", config.DISABLE_JIT)
        config.DISABLE_JIT = False
        yield


class KernelCompiler(compiler.Compiler):
    """Compiles a kernel and its callees into `_KernelLibrary`. numba's lock keeps other compilations out meanwhile."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        generator = self.state.targetctx.codegen()
        with ExitStack() as stack:
            stack.callback(setattr, generator, "_library_class", generator._library_class)
            generator._library_class = _KernelLibrary
            stack.enter_context(force_jit())
            if gc.isenabled():  # The IR is many small objects that stay alive, so a collection would free little.
                stack.callback(gc.enable)
                gc.disable()
            return super().compile_extra(function)
