"""Index checks in compiled kernels, enabled by `NUMBA_BOUNDSCHECK=1`.

A negative variable index reads outside its array in a kernel, but wraps around in plain Python, so
`NUMBA_DISABLE_JIT=1` cannot detect it. Exceptions do not propagate from subroutines or from pool
threads, so a failed check prints its location to standard output and aborts the process.
"""

from typing import Any

from llvmlite import ir
from numba import config
from numba.core import cgutils

IS_BOUNDS_CHECKED = bool(config.BOUNDSCHECK)


def emit_range_check(builder: Any, start: Any, count: int, size: Any, location: object) -> None:
    """Emit a check that `count` elements from index `start` are within an axis of `size`."""
    if IS_BOUNDS_CHECKED:
        is_negative = builder.icmp_signed("<", start, start.type(0))
        is_too_large = builder.icmp_signed(">", start, builder.sub(size, size.type(count)))
        escaped_location = ascii(str(location)).replace("%", "%%")
        message = f"Index %lld is out of bounds for size %lld in {escaped_location}"
        emit_abort_if(builder, builder.or_(is_negative, is_too_large), message, start, size)


def emit_abort_if(builder: Any, condition: Any, message: str, *values: Any) -> None:
    """Emit code that prints the `printf` format `message` and aborts if `condition` is true."""
    with cgutils.if_unlikely(builder, condition):
        cgutils.printf(builder, f"{message}\n", *values)
        flush_type = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t])
        flush = cgutils.get_or_insert_function(builder.module, flush_type, "fflush")
        builder.call(flush, [cgutils.voidptr_t(None)])
        abort_type = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, abort_type, "abort"), [])
