"""Simplified LLVM lowering for indexing, slicing and `range`, which make up most of a kernel.

Numba's lowering supports negative indices and any layout. That code takes seconds to compile, and
its tests for negative indices often remain in hot loops. So in a kernel, only a constant index may
be negative. Cases that are not handled here fall back to Numba.
"""

from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

from marginboost.jit.bounds_check import emit_range_check


def emit_array_view(
    context: Any, builder: Any, numba_type: Any, data: Any, shape: list[Any]
) -> Any:
    """Emit a C-contiguous array of `numba_type` and `shape` at the address `data`."""
    strides = [shape[0].type(context.get_abi_sizeof(context.get_data_type(numba_type.dtype)))]
    count = shape[0]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
        count = builder.mul(count, size)
    parts = {
        "data": data,
        "nitems": count,
        "itemsize": strides[-1],
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }
    model = context.data_model_manager[numba_type]
    array = model.get_value_type()(None)
    for name, value in parts.items():
        array = model.set(builder, array, value, name)
    return array


class _KernelLower(Lower):  # type: ignore[misc]
    def lower_getitem(
        self, result: Any, expression: Any, array: Any, index: Any, *other_args: Any
    ) -> Any:
        """Emit integer indexing and 1-D slicing of contiguous arrays, or defer to Numba."""
        if self._is_integer_indexing(array, index):
            address, shape = self._emit_address(array, index)
            if shape:
                return emit_array_view(self.context, self.builder, result, address, shape)
            element = self.typeof(array.name).dtype
            value = self.context.unpack_value(self.builder, element, address)
            return self.context.cast(self.builder, value, element, result)
        if (
            self.typeof(index.name) == types.slice2_type
            and self._is_contiguous_1d(array)
            and not self._has_negative_constant(index)
        ):
            return self._emit_slice(result, array, index)
        return super().lower_getitem(result, expression, array, index, *other_args)

    def lower_setitem(self, array: Any, index: Any, value: Any, *other_args: Any) -> Any:
        """Emit a direct store to one element of a contiguous array, or defer to Numba."""
        numba_type = self.typeof(array.name)
        if (
            not self._is_integer_indexing(array, index)
            or len(self._get_index_types(index)) < numba_type.ndim
        ):
            return super().lower_setitem(array, index, value, *other_args)
        address, _ = self._emit_address(array, index)
        loaded = self.loadvar(value.name)
        element = self.context.cast(self.builder, loaded, self.typeof(value.name), numba_type.dtype)
        return self.context.pack_value(self.builder, numba_type.dtype, element, address)

    def lower_expr(self, result: Any, expression: Any) -> Any:
        """Emit the start and step of a 64-bit `range` loop, or defer to Numba."""
        if expression.op == "getiter" and result == types.range_iter64_type:
            return self._emit_range_start(result, expression.value)
        if expression.op == "iternext" and self.typeof(expression.value.name) == (
            types.range_iter64_type
        ):
            return self._emit_range_step(result, expression.value)
        return super().lower_expr(result, expression)

    def _get_index_types(self, index: Any) -> tuple[Any, ...]:
        numba_type = self.typeof(index.name)
        return tuple(numba_type) if isinstance(numba_type, types.BaseTuple) else (numba_type,)

    def _is_contiguous_1d(self, array: Any) -> bool:
        numba_type = self.typeof(array.name)
        return isinstance(numba_type, types.Array) and (numba_type.layout, numba_type.ndim) == (
            "C",
            1,
        )

    def _is_integer_indexing(self, array: Any, index: Any) -> bool:
        """Return whether a contiguous array is indexed by integers, with no negative constant."""
        numba_type = self.typeof(array.name)
        return (
            isinstance(numba_type, types.Array)
            and numba_type.layout == "C"
            and all(
                isinstance(index_type, types.Integer) for index_type in self._get_index_types(index)
            )
            and not self._has_negative_constant(index)
        )

    def _has_negative_constant(self, index: Any) -> bool:
        """Return whether `index`, or a part of its tuple or slice, is a negative constant."""
        source = ir_utils.guard(ir_utils.get_definition, self.func_ir, index)
        if isinstance(source, ir.Const | ir.Global):
            parts = source.value if isinstance(source.value, tuple) else [source.value]
            return any(isinstance(part, int) and part < 0 for part in parts)
        if isinstance(source, ir.Expr) and source.op in ("build_tuple", "call"):
            parts = source.items if source.op == "build_tuple" else source.args
            is_composite = (
                source.op == "build_tuple" or self.typeof(index.name) == types.slice2_type
            )
            return is_composite and any(map(self._has_negative_constant, parts))
        return False

    def _emit_address(self, array: Any, index: Any) -> tuple[Any, list[Any]]:
        """Return the address of the indexed element or sub-array, and its shape."""
        builder = self.builder
        data, shape = self._emit_data_and_shape(array)
        index_types = self._get_index_types(index)
        operand = self.loadvar(index.name)
        is_tuple = isinstance(self.typeof(index.name), types.BaseTuple)
        values = cgutils.unpack_tuple(builder, operand, len(index_types)) if is_tuple else [operand]
        indices = [
            self.context.cast(builder, value, index_type, types.intp)
            for value, index_type in zip(values, index_types, strict=True)
        ]
        for axis_index, size in zip(indices, shape, strict=False):
            emit_range_check(builder, axis_index, 1, size, self.loc)
        position, *inner_indices = indices
        for axis, size in enumerate(shape[1:]):
            position = builder.mul(position, size, flags=["nsw"])
            if axis < len(inner_indices):
                position = builder.add(position, inner_indices[axis], flags=["nsw"])
        return builder.gep(data, [position], inbounds=True), shape[len(index_types) :]

    def _emit_slice(self, result: Any, array: Any, index: Any) -> Any:
        """Emit a view of a 1-D array, clamping the slice's bounds to its size."""
        builder = self.builder
        data, (size,) = self._emit_data_and_shape(array)
        bounds = self.loadvar(index.name)
        stop = self._emit_min(builder.extract_value(bounds, 1), size)
        start = self._emit_min(builder.extract_value(bounds, 0), stop)
        # A negative `stop` makes `start` negative too.
        emit_range_check(builder, start, 0, size, self.loc)
        address = builder.gep(data, [start], inbounds=True)
        return emit_array_view(self.context, builder, result, address, [builder.sub(stop, start)])

    def _emit_data_and_shape(self, array: Any) -> tuple[Any, list[Any]]:
        numba_type = self.typeof(array.name)
        model = self.context.data_model_manager[numba_type]
        value = self.loadvar(array.name)
        shape = model.get(self.builder, value, "shape")
        return model.get(self.builder, value, "data"), cgutils.unpack_tuple(self.builder, shape)

    def _emit_min(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def _emit_range_start(self, result: Any, source: Any) -> Any:
        """Emit a `range` iterator whose counter is a stack variable."""
        builder = self.builder
        start, stop, step = cgutils.unpack_tuple(builder, self.loadvar(source.name), 3)
        model = self.context.data_model_manager[result]
        iterator = model.get_value_type()(None)
        parts = {"iter": cgutils.alloca_once_value(builder, start), "stop": stop, "step": step}
        for name, value in parts.items():
            iterator = model.set(builder, iterator, value, name)
        return iterator

    def _emit_range_step(self, result: Any, source: Any) -> Any:
        """Emit the counter's increment, and return the pair (current value, is valid)."""
        builder = self.builder
        model = self.context.data_model_manager[types.range_iter64_type]
        iterator = self.loadvar(source.name)
        counter, stop, step = (
            model.get(builder, iterator, part) for part in ("iter", "stop", "step")
        )
        index = builder.load(counter)
        builder.store(builder.add(index, step, flags=["nsw"]), counter)
        has_next = builder.select(
            builder.icmp_signed(">", step, step.type(0)),
            builder.icmp_signed("<", index, stop),
            builder.icmp_signed(">", index, stop),
        )
        pair = self.context.get_value_type(result)(None)
        return builder.insert_value(builder.insert_value(pair, index, 0), has_next, 1)


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLowering(NativeLowering):  # type: ignore[misc]
    _name = "marginboost_lowering"

    @property
    def lowering_class(self) -> Any:
        return _KernelLower
