"""An eight-lane SIMD vector type, for loops too short for the compiler to vectorize well.

In a kernel a vector supports +, -, * and /, with a vector or a scalar. LLVM splits it over as many
registers as the processor needs. When the JIT is disabled, it is a NumPy array.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from marginboost.jit.decorators import IS_JIT_ENABLED
from marginboost.jit.intrinsics import (
    define_intrinsic,
    define_jit_only_intrinsic,
    emit_broadcast,
    emit_element_address,
    emit_vector_load,
    view_elements,
)

LANE_COUNT = 8  # 512 bits: the width of an AVX-512 register.
# LLVM does not reliably find the instructions that permute lanes, so they are called by name.
_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = IS_JIT_ENABLED and "+avx512f" in _CPU_FEATURES
_INT32 = ir.IntType(32)
_LANES = np.arange(LANE_COUNT)
ALL_LANES = 2**LANE_COUNT - 1
# For each mask of lanes, one vector: the indices of its set lanes in order, then of the others.
SET_LANES = np.argsort(
    ~np.arange(ALL_LANES + 1)[:, None] >> _LANES & 1, kind="stable"
).astype(np.uint32).ravel()  # fmt: skip


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, value_type: Any) -> None:
        element = manager.lookup(value_type.dtype).get_value_type()
        super().__init__(manager, value_type, ir.VectorType(element, LANE_COUNT))


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _as_vector(builder: Any, value: Any) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return value if is_vector else emit_broadcast(builder, value, LANE_COUNT)


def _get_operand_type(vector: Any, other: Any) -> Any:
    """Return the type of `other` as an operand of `vector`: the vector type, or its scalar type."""
    return vector if isinstance(other, _Vector) else vector.dtype


@define_intrinsic(
    lambda value: np.full(LANE_COUNT, value, np.float64 if isinstance(value, float) else np.int64)
)
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    dtype = types.float64 if isinstance(value, types.Float) else types.int64
    return _Vector(dtype)(dtype), lambda context, builder, _, args: _as_vector(builder, args[0])


@define_intrinsic(lambda array, start: view_elements(array, start, LANE_COUNT).copy())
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Load eight values from flat index `start` of a contiguous array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_vector_load(context, builder, signature, args, LANE_COUNT)

    return _Vector(array.dtype)(array, types.int64), emit_code


@define_intrinsic(
    lambda array, start, vector: np.copyto(view_elements(array, start, LANE_COUNT), vector)
)
def store_vector(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Store `vector` at flat index `start` of a contiguous array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, signature, args, LANE_COUNT)
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, _Vector(array.dtype)), emit_code


@define_intrinsic(lambda vector, lane, value: np.where(lane == _LANES, value, vector))
def with_lane(_: Any, vector: Any, lane: Any, value: Any) -> Any:
    """Return `vector` with `lane` replaced by `value`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_element(args[0], args[2], args[1])

    return vector(vector, types.int64, vector.dtype), emit_code


def _emit_index_load(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """Emit a load of eight indices from `args[1][args[2]:]`, zero-extended to `width` bits."""
    lanes = emit_vector_load(context, builder, signature, args, LANE_COUNT, operand=1)
    return builder.zext(lanes, ir.VectorType(ir.IntType(width), LANE_COUNT))


def _emit_llvm_call(builder: Any, name: str, arguments: Any, result: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, whose return type is `result`."""
    value_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


@define_intrinsic(lambda vector, lanes, start: vector[view_elements(lanes, start, LANE_COUNT)])
def permute_lanes(_: Any, vector: Any, lanes: Any, start: Any) -> Any:
    """Return `vector[lanes[start : start + 8]]`, for a vector of 32-bit integers."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane_indices = _emit_index_load(context, builder, signature, args, 32)
        if "+avx2" in _CPU_FEATURES:
            arguments = args[0], lane_indices
            return _emit_llvm_call(builder, "llvm.x86.avx2.permd", arguments, lane_indices.type)
        selected = args[0]
        for lane in map(_INT32, range(LANE_COUNT)):
            value = builder.extract_element(args[0], builder.extract_element(lane_indices, lane))
            selected = builder.insert_element(selected, value, lane)
        return selected

    return vector(vector, lanes, types.int64), emit_code


@define_jit_only_intrinsic
def load_table(_: Any, values: Any, size: Any) -> Any:
    """Load `values` into vectors for `lookup_table_entries`. `size` is a literal multiple of 16."""
    table = types.UniTuple(_Vector(types.float64), size.literal_value // LANE_COUNT)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(values)(context, builder, args[0])
        value_type = context.get_value_type(table.dtype)
        vectors = builder.bitcast(array.data, value_type.as_pointer())
        count = _as_vector(builder, array.nitems)
        name = f"llvm.masked.load.v{LANE_COUNT}f64.p0"
        table_vectors = []
        for index in range(table.count):
            indices = count.type(list(range(index * LANE_COUNT, (index + 1) * LANE_COUNT)))
            is_in_bounds = builder.icmp_signed("<", indices, count)
            address = builder.gep(vectors, [_INT32(index)])
            arguments = address, _INT32(1), is_in_bounds, value_type(None)
            table_vectors.append(_emit_llvm_call(builder, name, arguments, value_type))
        return cgutils.pack_array(builder, table_vectors)

    return table(values, size), emit_code


@define_jit_only_intrinsic
def lookup_table_entries(_: Any, table: Any, indices: Any, start: Any) -> Any:
    """Return `table[indices[start : start + 8]]` from registers. It requires `HAS_AVX512`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, args[0])
        lane_indices = _emit_index_load(context, builder, signature, args, 64)
        name = "llvm.x86.avx512.vpermi2var.pd.512"
        selected = vectors[0]
        for index in range(0, len(vectors), 2):
            arguments = vectors[index], lane_indices, vectors[index + 1]
            candidates = _emit_llvm_call(builder, name, arguments, selected.type)
            first_entry = lane_indices.type([index * LANE_COUNT] * LANE_COUNT)
            is_selected = builder.icmp_unsigned(">=", lane_indices, first_entry)
            selected = builder.select(is_selected, candidates, selected)
        return selected

    return table.dtype(table, indices, types.int64), emit_code


@define_intrinsic(
    lambda array, start: view_elements(array, start, LANE_COUNT).view("<u4").reshape(-1, 2).T
)
def load_halves(_: Any, array: Any, start: Any) -> Any:
    """Load eight floats as two vectors: their low and their high 32 bits."""
    halves_type = types.UniTuple(_Vector(types.uint32), 2)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = emit_vector_load(context, builder, signature, args, LANE_COUNT)
        words = builder.bitcast(floats, ir.VectorType(_INT32, 2 * LANE_COUNT))
        halves = (list(range(half, 2 * LANE_COUNT, 2)) for half in range(2))
        return cgutils.pack_array(
            builder, [_emit_shuffle(builder, words, words, lanes) for lanes in halves]
        )

    return halves_type(array, types.int64), emit_code


@define_intrinsic(lambda low, high: np.column_stack([low, high]).view("<f8")[:, 0])
def join_halves(_: Any, low: Any, high: Any) -> Any:
    """Return the eight floats whose halves are `low` and `high`; see `load_halves`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [lane + half * LANE_COUNT for lane in range(LANE_COUNT) for half in range(2)]
        words = _emit_shuffle(builder, args[0], args[1], lanes)
        return builder.bitcast(words, context.get_value_type(signature.return_type))

    return _Vector(types.float64)(low, high), emit_code


@define_intrinsic(lambda vector: vector.astype(np.float64))
def to_floats(_: Any, vector: Any) -> Any:
    """Convert non-negative integers to floats. AVX2 would convert signed ones lane by lane."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.uitofp(args[0], context.get_value_type(signature.return_type))

    return _Vector(types.float64)(vector), emit_code


@define_intrinsic(
    lambda previous, addend, count: previous[-1] + (addend * (count > _LANES)).cumsum()
)
def compute_prefix_sums(_: Any, previous: Any, addend: Any, count: Any) -> Any:
    """Return the prefix sums of the first `count` lanes of `addend`, plus `previous[-1]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = args[1].type
        lane_indices = value_type(list(range(LANE_COUNT)))
        is_included = builder.icmp_signed("<", lane_indices, _as_vector(builder, args[2]))
        total = builder.select(is_included, args[1], value_type(None))
        for shift in (1, 2, 4):
            lanes = list(range(LANE_COUNT - shift, 2 * LANE_COUNT - shift))
            total = builder.add(total, _emit_shuffle(builder, value_type(None), total, lanes))
        carry = _emit_shuffle(builder, args[0], args[0], [LANE_COUNT - 1] * LANE_COUNT)
        return builder.add(total, carry)

    return addend(previous, addend, types.int64), emit_code


@define_intrinsic(lambda vector, limit, then, otherwise: np.where(vector > limit, then, otherwise))
def select_if_greater(_: Any, vector: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Return `then if vector > limit else otherwise` for each lane of floats."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, limits, candidates, others = (_as_vector(builder, arg) for arg in args)
        return builder.select(builder.fcmp_ordered(">", values, limits), candidates, others)

    operand_types = (_get_operand_type(vector, operand) for operand in (limit, then, otherwise))
    return vector(vector, *operand_types), emit_code


@define_intrinsic(lambda word, then, otherwise: np.where(word >> _LANES & 1, then, otherwise))
def select_by_mask(_: Any, word: Any, then: Any, otherwise: Any) -> Any:
    """Return lane i of `then` if bit i of `word` is set, and of `otherwise` if not."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.trunc(args[0], ir.IntType(LANE_COUNT))
        mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANE_COUNT))
        return builder.select(mask, *args[1:])

    return then(types.int64, then, then), emit_code


@define_intrinsic(lambda first, second, addend: first * second + addend)
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend` for float vectors, fused where the processor allows."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_llvm_call(builder, f"llvm.fmuladd.v{LANE_COUNT}f64", args, args[0].type)

    return first(first, first, first), emit_code


def _emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emit the pairwise reduction of the lanes of `vector` with `combine`."""
    for shift in (4, 2, 1):
        lanes = [lane ^ shift for lane in range(LANE_COUNT)]
        vector = combine(vector, _emit_shuffle(builder, vector, vector, lanes))
    return builder.extract_element(vector, _INT32(0))


@define_intrinsic(np.max)
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of eight floats, none of which may be NaN."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_max(first: Any, second: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", first, second), first, second)

        return _emit_reduction(builder, args[0], emit_max)

    return types.float64(vector), emit_code


@define_intrinsic(np.sum)
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of eight floats."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_reduction(builder, args[0], builder.fadd)

    return types.float64(vector), emit_code


def _define_operator(function: Callable[..., Any], float_opcode: str, integer_opcode: str) -> None:
    """Overload `function` for vectors as one LLVM instruction, broadcasting scalar operands."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, operands: tuple[Any, ...], _: Any) -> Any:
            vector = next((operand for operand in operands if isinstance(operand, _Vector)), None)
            if vector is None:
                return None
            return vector(*(_get_operand_type(vector, operand) for operand in operands))

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = float_opcode if signature.return_type.dtype == types.float64 else integer_opcode
        return getattr(builder, name)(*(_as_vector(builder, arg) for arg in args))

    infer_global(function, types.Function(Template))
    for operands in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *operands)(emit_code)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")
