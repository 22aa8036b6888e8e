import pytest
from flatbuffers import flexbuffers

from microtwin.schema import Location, ModelError
from microtwin.schema.attributes import decode_attributes


def test_every_kind_of_value():
    options = {"a": 1, "b": [1.5, "x", {"c": None}], "d": True, "e": b"\0\1"}
    assert decode_attributes(bytes(flexbuffers.Dumps(options)), Location()) == options


def test_shared_bytes_cannot_expand_without_bound():
    """Thirty vectors, each of which holds the one before it twice."""
    vectors = (bytes([2, back, back + 1, 40, 40]) for back in [1, *[5] * 29])
    with pytest.raises(ModelError, match="far more than their size"):
        decode_attributes(bytes([0]) + b"".join(vectors) + bytes([4, 40, 1]), Location())
