"""The decorators for compiled functions.

Kernels release the GIL, so `utils.parallel` or a `ThreadPool` can run them concurrently. They do
not allocate, so Numba's reference counting is disabled and an array view in a hot loop is free.
Only a constant index may be negative, and an exception in a subroutine is not propagated.

With `NUMBA_DISABLE_JIT=1` they run as plain Python, where a debugger can step through them. With
`NUMBA_BOUNDSCHECK=1` they check every index (see `bounds_check`).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol, cast, overload

import numba
import numpy as np

from marginboost.jit.cache import KernelCache
from marginboost.jit.linking import KERNEL_OPTIONS, KernelPipeline, register_subroutine

type FastMath = Literal["contract", "reassociate"] | None

IS_JIT_ENABLED = not numba.config.DISABLE_JIT
_FASTMATH_FLAGS = {"contract": {"contract"}, "reassociate": {"reassoc", "contract"}}


def _wrap_to_unsigned(value: Any) -> Any:
    """Convert `value` to uint64, wrapping a negative `int` as compiled code does."""
    return np.uint64(int(value) % 2**64)


# These behave the same with and without the JIT. Mixing signed and unsigned gives a float.
to_signed = cast(Callable[[Any], int], np.int64)
to_unsigned = cast(Callable[[Any], int], np.uint64 if IS_JIT_ENABLED else _wrap_to_unsigned)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call from Python, and cache the result on disk."""
    if not IS_JIT_ENABLED:  # Compiled code ignores overflow and division by zero.
        return np.errstate(all="ignore")(function)
    dispatcher = numba.njit(pipeline_class=KernelPipeline, **KERNEL_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


class _Decorator(Protocol):
    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...


@overload
def subroutine[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def subroutine(
    *, inline: bool = ..., optimize: Literal["speed", "size"] = ..., fastmath: FastMath = ...
) -> _Decorator: ...
def subroutine(
    function: Any = None,
    /,
    *,
    inline: bool = False,
    optimize: Literal["speed", "size"] = "speed",
    fastmath: FastMath = None,
) -> Any:
    """Register a function that kernels may call. It is compiled as a part of each of them.

    Parameters
    ----------
    inline : bool
        Always inline it, for the body of a hot loop. By default it is never inlined, which keeps
        compile times short.
    optimize : {"speed", "size"}
        `"size"` skips loop unrolling and vectorization, where they would not justify their compile
        time.
    fastmath : {"contract", "reassociate"}, optional
        `"contract"` allows fused multiply-adds. `"reassociate"` also allows sums to be reordered,
        so that they vectorize. Both preserve NaN and infinity.
    """
    if function is None:
        return partial(subroutine, inline=inline, optimize=optimize, fastmath=fastmath)
    attributes = ["alwaysinline" if inline else "noinline"]
    if optimize == "size":
        attributes.append("optsize")
    options = {} if fastmath is None else {"fastmath": _FASTMATH_FLAGS[fastmath]}
    register_subroutine(function, attributes, **options)
    return function


def is_cached(compiled: Any) -> bool:
    """Return whether the kernel `compiled` needs no compilation, for at least one signature."""
    return not IS_JIT_ENABLED or bool(compiled._cache.has_files)
