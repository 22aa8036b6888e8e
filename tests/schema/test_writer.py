import flatbuffers
import numpy as np
import pytest
from circle_schema.v0_10.circle.Model import ModelT

from microtwin.schema import ModelError, load_model
from microtwin.schema.writer import write_model
from support.digits import INT8
from support.networks import branchy


def plain(value):
    if isinstance(value, list | np.ndarray):
        return [plain(item) for item in value]
    return {k: plain(v) for k, v in vars(value).items()} if hasattr(value, "__dict__") else value


def unpacked(data):
    return plain(ModelT.InitFromPackedBuf(data))


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
def test_everything_else_is_kept(identifier):
    old = INT8.read_bytes().replace(b"TFL3", identifier, 1)
    new = write_model(load_model(old), {"note": b"hello"}, {})
    before, after = unpacked(old), unpacked(new)
    assert before["signatureDefs"] and before["metadata"]
    assert after["metadata"].pop()["name"] == b"note"
    assert bytes(after["buffers"].pop()["data"]) == b"hello"
    assert (after, new[4:8]) == (before, identifier)


def test_buffers_keep_their_alignment():
    def offsets(data):
        model = load_model(data)
        start = np.frombuffer(model.data, np.uint8).ctypes.data
        stored = [t.data for t in model.main.tensors if t.data] + [model.metadata.get("note", b"")]
        return [(np.frombuffer(part, np.uint8).ctypes.data - start) % 16 for part in stored]

    old = INT8.read_bytes()
    assert offsets(write_model(load_model(old), {"note": b"abc"}, {})) == [*offsets(old)[:-1], 0]


@pytest.mark.parametrize("second", [b"12345", b"longer than before"])
def test_an_entry_is_replaced(second):
    once = write_model(load_model(INT8), {"note": b"hello"}, {})
    twice = write_model(load_model(once), {"note": second}, {})
    assert bytes(load_model(twice).metadata["note"]) == second
    assert len(unpacked(twice)["metadata"]) == len(unpacked(once)["metadata"])


def test_operators_change_places():
    old, order = branchy(2), [0, 2, 1, 3, 4]
    before, after = (unpacked(data) for data in (old, write_model(load_model(old), {}, {0: order})))
    operators = before["subgraphs"][0]["operators"]
    operators[:] = [operators[index] for index in order]
    assert after == before


def test_a_root_field_of_a_newer_schema_is_refused(monkeypatch):
    model, builder = ModelT.InitFromPackedBuf(INT8.read_bytes()), flatbuffers.Builder()
    import circle_schema.v0_10.circle.Model as generated

    def start_with_more(packer):
        packer.StartObject(12)
        packer.PrependUint32Slot(11, 7, 0)

    monkeypatch.setattr(generated, "ModelStart", start_with_more)
    builder.Finish(model.Pack(builder), b"TFL3")
    with pytest.raises(ModelError, match="would lose"):
        write_model(load_model(builder.Output()), {"note": b"x"}, {})
