import struct

import pytest

from marginboost.importers.ubjson import parse_ubjson


def test_array_of_heterogeneous_objects():
    objects = [
        b"{i\1a[$U#i\2\7\7i\1bSi\1x}",
        b"{i\1a[$U#i\1\7i\1bSi\2xy}",
        b"{i\1a[$i#I\0\1\xffi\1bT}",
        b"{i\1b{i\1aZ}i\1a[i\3]}",
    ]
    parsed = parse_ubjson(b"[" + b"".join(objects) + b"]")
    assert [list(item["a"]) for item in parsed] == [[7, 7], [7], [-1], [3]]
    assert [item["b"] for item in parsed] == ["x", "xy", True, {"a": None}]


@pytest.mark.parametrize("value", [b"S", b"[$U#"])
@pytest.mark.parametrize("length", [b"i\xff", b"i\x7f", b"L\x7f" + bytes(7)])
def test_out_of_range_length_raises(value, length):
    with pytest.raises((ValueError, LookupError, struct.error)):
        parse_ubjson(b"{i\1a" + value + length + b"xy}")
