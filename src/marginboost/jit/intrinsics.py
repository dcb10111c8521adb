"""Machine instructions that Numba does not expose. LLVM maps each to the host processor.

Each intrinsic has a Python version, which runs when the JIT is disabled. The atomic operations
need none, because the thread pool then starts no workers.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from marginboost.jit.bounds_check import emit_range_check
from marginboost.jit.decorators import IS_JIT_ENABLED
from marginboost.jit.lowering import emit_array_view
from marginboost.utils.arrays import Array

Intrinsic = Callable[..., Any]

_INT32 = ir.IntType(32)


def define_intrinsic(python_version: Intrinsic) -> Callable[[Intrinsic], Intrinsic]:
    """Return a decorator that defines an intrinsic, or selects `python_version` without the JIT."""
    return cast(Intrinsic, intrinsic) if IS_JIT_ENABLED else lambda definition: python_version


def define_jit_only_intrinsic(definition: Intrinsic) -> Intrinsic:
    """Define an intrinsic that is never called when the JIT is disabled."""
    return cast(Intrinsic, intrinsic(prefer_literal=True)(definition))


def view_elements(array: Array, start: int, count: int) -> Array:
    """Return a bounds-checked view of `count` flat elements, for the Python versions."""
    if not 0 <= start <= array.size - count:
        raise IndexError(f"{count} elements from {start} are not all in an array of {array.size}.")
    return array.reshape(-1)[start : start + count]


def emit_element_address(
    context: Any, builder: Any, signature: Any, args: Any, count: int = 1, operand: int = 0
) -> Any:
    """Emit the address of an element of the contiguous array `args[operand]`.

    The flat index is `args[operand + 1]`. `count` is the number of elements that will be accessed.
    """
    array = context.make_array(signature.args[operand])(context, builder, args[operand])
    start = args[operand + 1]
    if count:
        emit_range_check(builder, start, count, array.nitems, builder.function.name)
    return builder.gep(array.data, [start])


def emit_invariant_load(builder: Any, address: Any) -> Any:
    """Emit a load from memory that does not change while a kernel runs."""
    value = builder.load(address)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _emit_bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@define_intrinsic(lambda array: array.reshape(-1))
def as_flat(_: Any, array: Any) -> Any:
    """Return a 1-D view of a contiguous array. Unlike `reshape`, it needs no call or division."""
    flat_type = array.copy(ndim=1)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        return emit_array_view(context, builder, flat_type, source.data, [source.nitems])

    return flat_type(array), emit_code


@define_intrinsic(lambda value: np.float64(value).view(np.int64))
def float_to_bits(_: Any, value: Any) -> Any:
    """Reinterpret a float64 as an int64."""
    return types.int64(types.float64), _emit_bitcast


@define_intrinsic(lambda value: np.int64(value).view(np.float64))
def bits_to_float(_: Any, value: Any) -> Any:
    """Reinterpret an int64 as a float64."""
    return types.float64(types.int64), _emit_bitcast


@define_intrinsic(lambda condition, step: step if condition else 0)
def select_or_zero(_: Any, condition: Any, step: Any) -> Any:
    """Return `step if condition else 0` without a branch, which a binary search mispredicts."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        selected = builder.select(args[0], args[1], args[1].type(0))
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return types.int64(types.boolean, types.int64), emit_code


@define_intrinsic(lambda word: (int(word) & -int(word)).bit_length() - 1)
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of the nonzero `word`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit_code


@define_intrinsic(lambda word: (int(word) % 2**64).bit_count())
def count_set_bits(_: Any, word: Any) -> Any:
    """Return the population count of the 64-bit `word`."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


def _pack_word(flags: Array) -> Any:
    return np.packbits(flags, bitorder="little").view("<i8")[0]


def emit_vector_load(
    context: Any, builder: Any, signature: Any, args: Any, count: int, operand: int = 0
) -> Any:
    """Emit a load of `count` elements of `args[operand]` from flat index `args[operand + 1]`."""
    vector_type = ir.VectorType(context.get_data_type(signature.args[operand].dtype), count)
    address = emit_element_address(context, builder, signature, args, count, operand)
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)


@define_intrinsic(
    lambda array, start: view_elements(array, start, 8 // array.itemsize).view("<i8")[0]
)
def load_word(_: Any, array: Any, start: Any) -> Any:
    """Load the eight bytes from flat index `start` as one integer, with that element lowest."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = emit_vector_load(context, builder, signature, args, 64 // array.dtype.bitwidth)
        return builder.bitcast(lanes, ir.IntType(64))

    return types.int64(array, types.int64), emit_code


def emit_broadcast(builder: Any, value: Any, count: int) -> Any:
    """Emit a vector of `count` copies of the scalar `value`."""
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, count)(None))


def _flag_in_range_in_python(values: Array, start: int, low: int, high: int) -> Any:
    lanes = view_elements(values, start, 64)
    return _pack_word((low <= lanes) & (lanes <= high))


@define_intrinsic(_flag_in_range_in_python)
def flag_in_range(_: Any, values: Any, start: Any, low: Any, high: Any) -> Any:
    """Return a bit mask of `low <= value <= high` for the 64 integers from `values[start]`.

    `low` must not exceed `high`.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = emit_vector_load(context, builder, signature, args, 64)
        # A value below `low` wraps around, so one unsigned comparison tests both bounds.
        distances = builder.sub(lanes, emit_broadcast(builder, args[2], 64))
        width = emit_broadcast(builder, builder.sub(args[3], args[2]), 64)
        return builder.bitcast(builder.icmp_unsigned("<=", distances, width), ir.IntType(64))

    return types.int64(values, types.int64, values.dtype, values.dtype), emit_code


@define_intrinsic(lambda flags, start: _pack_word(view_elements(flags, start, 64) != 0))
def pack_flags(_: Any, flags: Any, start: Any) -> Any:
    """Return a bit mask of the nonzero bytes among the 64 from `flags[start]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = emit_vector_load(context, builder, signature, args, 64)
        return builder.bitcast(builder.icmp_unsigned("!=", lanes, lanes.type(None)), ir.IntType(64))

    return types.int64(flags, types.int64), emit_code


@define_intrinsic(
    lambda values, start, limit: int((view_elements(values, start, 16) < limit).sum())
)
def count_below(_: Any, values: Any, start: Any, limit: Any) -> Any:
    """Count the values less than `limit` among the 16 floats from `values[start]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = emit_vector_load(context, builder, signature, args, 16)
        is_below = builder.fcmp_ordered("<", lanes, emit_broadcast(builder, args[2], 16))
        bits = builder.bitcast(is_below, ir.IntType(16))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.int64(values, types.int64, types.float64), emit_code


@define_jit_only_intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    """Load the int64 `array[index]` with acquire ordering."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, signature, args)
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(array, types.int64), emit_code


@define_jit_only_intrinsic
def atomic_store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store `value` in `array[index]` with release ordering."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, signature, args)
        builder.store_atomic(args[2], address, "release", 8)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64), emit_code


@define_jit_only_intrinsic
def compare_exchange(_: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Atomically store `value` if `array[index] == expected`. Return whether it was stored."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, signature, args)
        result = builder.cmpxchg(address, args[2], args[3], "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return types.boolean(array, types.int64, types.int64, types.int64), emit_code


@define_jit_only_intrinsic
def call_address(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Call the C function at `address` with two integer arguments."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit_code


@define_intrinsic(lambda array, index: None)
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line that holds the element at the flat `index` of a contiguous array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # A prefetch cannot fault, so `index` is not checked.
        element = emit_element_address(context, builder, signature, args, count=0)
        address = builder.bitcast(element, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # LLVM's codes for: read access, maximum locality, data cache.
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), emit_code
