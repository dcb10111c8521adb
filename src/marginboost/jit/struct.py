"""Named arrays and numbers that kernels take by reference, like a pointer to a struct in C.

Numba passes a named tuple of arrays as a hundred separate words. That makes a call cost
microseconds and compiling take seconds. A `Struct` is one word, which other threads can use too.
"""

import zlib
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, cast, dataclass_transform

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox

from marginboost.jit.intrinsics import emit_invariant_load
from marginboost.jit.lowering import emit_array_view
from marginboost.utils.arrays import Ints

_WORD = ir.IntType(64)
_WORDS_PER_FIELD = 4  # An array's address, and the sizes of up to three dimensions.
_NUMBER_TYPES = {"bool": types.boolean, "int": types.int64, "float": types.float64}


@dataclass_transform(eq_default=False)
class Struct:
    """Subclass it like a dataclass. Kernels read its fields, and write only into its arrays.

    A field holds a C-contiguous array, a `Struct`, a tuple of same-typed structs, or a `bool`,
    `int` or `float`, which must be annotated as such. Between calls, Python may assign it a value
    of the same type.
    """

    _layout: ClassVar[dict[str, tuple[int, Any]]]  # Field index, and Numba type if scalar.
    _words: ClassVar[Ints]
    _address: ClassVar[int]
    _address_tables: ClassVar[dict[str, Ints]]
    _field_types: ClassVar[dict[str, Any]]
    _numba_type_: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        declared_fields = fields(cast(Any, dataclass(eq=False, repr=False)(cls)))
        cls._layout = {
            field.name: (index, _NUMBER_TYPES.get(getattr(field.type, "__name__", "")))
            for index, field in enumerate(declared_fields)
        }

    def __post_init__(self) -> None:
        attributes = vars(self)
        layout = self._layout
        attributes["_words"] = np.zeros((len(layout), _WORDS_PER_FIELD), np.int64)
        attributes["_address"] = self._words.ctypes.data
        attributes["_address_tables"] = {}
        field_types = {name: self._get_field_type(name, attributes[name]) for name in layout}
        attributes["_field_types"] = field_types
        struct_type = _get_struct_type(type(self).__name__, tuple(field_types.items()))
        attributes["_numba_type_"] = struct_type
        for name in layout:
            self._pack_field(name, attributes[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if "_field_types" in vars(self):
            if self._get_field_type(name, value) != self._field_types[name]:
                raise TypeError(f"{type(self).__name__}.{name} cannot change its type.")
            self._pack_field(name, value)
        vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self._layout)

    def _get_field_type(self, name: str, value: Any) -> Any:
        """Return a field's Numba type, or `(element type, ndim)` for an array or a tuple."""
        if (number_type := self._layout[name][1]) is not None:
            return number_type
        if isinstance(value, Struct):
            return value._numba_type_
        if isinstance(value, tuple):
            (element,) = {item._numba_type_ for item in value}
            return element, 1
        if not value.flags.c_contiguous:
            raise TypeError(f"{type(self).__name__}.{name} must be contiguous.")
        return value.dtype, value.ndim

    def _pack_field(self, name: str, value: Any) -> None:
        """Write a field's words: a number, a struct address, or a data pointer and shape."""
        index, number_type = self._layout[name]
        words = self._words[index]
        if number_type is not None:
            words.view(np.float64 if number_type == types.float64 else np.int64)[0] = value
        elif isinstance(value, Struct):
            words[0] = value._address
        else:
            if isinstance(value, tuple):
                addresses = [item._address for item in value]
                value = self._address_tables[name] = np.array(addresses, np.int64)
            words[: 1 + value.ndim] = value.ctypes.data, *value.shape


@cache
def _get_struct_type(name: str, field_types: tuple[tuple[str, Any], ...]) -> Any:
    """Return the cached Numba type of a struct, whose array fields are C-contiguous."""

    def to_numba_type(field_type: Any) -> Any:
        if not isinstance(field_type, tuple):
            return field_type
        element, n_dimensions = field_type
        element = from_dtype(element) if isinstance(element, np.dtype) else element
        return types.Array(element, n_dimensions, "C")

    field_by_name = {field: to_numba_type(field_type) for field, field_type in field_types}
    return _StructType(name, field_by_name)


class _StructType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, field_by_name: dict[str, Any]) -> None:
        self.field_by_name = field_by_name
        # Numba identifies types by name, and includes the name in every symbol.
        super().__init__(name=f"{name}_{zlib.crc32(str(field_by_name).encode()):08x}")


register_model(_StructType)(models.OpaqueModel)


@infer_getattr
class _FieldTemplate(AttributeTemplate):  # type: ignore[misc]
    key = _StructType

    def generic_resolve(self, struct: _StructType, name: str) -> Any:
        return struct.field_by_name.get(name)


@unbox(_StructType)  # type: ignore[untyped-decorator]
def _unbox_struct(_: Any, struct: Any, unboxing: Any) -> Any:
    address = unboxing.pyapi.object_getattr_string(struct, "_address")
    pointer = unboxing.pyapi.long_as_voidptr(address)
    unboxing.pyapi.decref(address)
    return NativeValue(pointer)


@lower_getattr_generic(_StructType)  # type: ignore[untyped-decorator]
def _emit_field_load(
    context: Any, builder: Any, struct: _StructType, pointer: Any, name: str
) -> Any:
    """Emit invariant loads of the field `name`, as a scalar or as an array view."""
    field = struct.field_by_name[name]
    words = builder.bitcast(pointer, _WORD.as_pointer())
    first_word = list(struct.field_by_name).index(name) * _WORDS_PER_FIELD

    def load_word(word: int, llvm_type: Any) -> Any:
        address = builder.gep(words, [_WORD(first_word + word)], inbounds=True)
        return emit_invariant_load(builder, builder.bitcast(address, llvm_type.as_pointer()))

    if field == types.boolean:
        return builder.icmp_signed("!=", load_word(0, _WORD), _WORD(0))
    if not isinstance(field, types.Array):
        return load_word(0, context.get_value_type(field))
    data = load_word(0, context.get_data_type(field.dtype).as_pointer())
    shape = [load_word(1 + axis, _WORD) for axis in range(field.ndim)]
    return emit_array_view(context, builder, field, data, shape)
