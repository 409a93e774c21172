"""A hint to LLVM for kernels that schedule their vectors by hand."""

from typing import Any

from numba.core import types
from numba.extending import intrinsic


@intrinsic
def disable_unrolling(_: Any) -> Any:
    """Keeps LLVM from inlining the calling kernel and unrolling its loops. Either would spill its vector registers."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optsize")

    return types.void(), emit_ir
