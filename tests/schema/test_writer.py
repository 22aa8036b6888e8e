import copy
import io
import pickle
import struct
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace

import flatbuffers
import numpy as np
import pytest
from circle_schema.v0_10.circle.Model import ModelT

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError, Op, load_model
from microtwin.schema.editor import Editor
from microtwin.schema.flatbuffer import Flatbuffer
from microtwin.schema.writer import write_model
from microtwin.tools.inputs import random_inputs
from support.builder import Builder, table
from support.digits import INT8
from support.peers import needs_tflm, run_tflm
from support.shared import SHARED, TFLM_MODELS, model_path, needs_shared

newest = pytest.importorskip("ai_edge_litert.schema_py_generated")

POSITIONS = {"stored_at", "base"}


def plain(value):
    """Of a Model or of the generated object API, so that == compares all of it."""
    if is_dataclass(value):
        return {
            f.name: plain(getattr(value, f.name)) for f in fields(value) if f.name not in POSITIONS
        }
    if isinstance(value, np.ndarray | memoryview):
        return value.tobytes() or None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value] or None
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "__dict__") and not isinstance(value, int):
        return plain(vars(value))
    return value or None if isinstance(value, bytes) else value


def assert_survives(data):
    old = load_model(data)
    new = load_model(write_model(old))
    assert plain(replace(new, data=b"")) == plain(replace(old, data=b""))
    return new


def unpacked(data):
    return plain((ModelT if data[4:8] == b"CIR0" else newest.ModelT).InitFromPackedBuf(data))


def renumbered(data):
    """The file after an edit that moves every tensor's table and changes the operator."""
    editor = Editor(load_model(data))
    op = editor.old.main.operators[0]
    with editor.main.replacing(op):
        copied = editor.main.tensor(editor.old.main.tensors[op.inputs[0]])
        editor.main.add(Op.ABS, [op.inputs[0]], [copied])
        editor.main.copy(op, [copied, *op.inputs[1:]])
    return write_model(editor.finish()[0])


@needs_shared
def test_every_readable_shared_model_survives():
    count = 0
    for path in sorted([*SHARED.rglob("*.tflite"), *SHARED.rglob("*.circle")]):
        try:
            old = load_model(path.read_bytes())
        except ModelError:
            continue
        new = assert_survives(old.data)
        # The generated readers see the fields that ours skips. File offsets are bound to change.
        if not (old.outside or any(op.outside for op in old.main.operators)):
            assert unpacked(new.data) == unpacked(old.data), path
        count += 1
    assert count > 500


@needs_shared
@needs_tflm
@pytest.mark.parametrize("name", TFLM_MODELS)
def test_the_wheel_gives_the_same_outputs_from_the_written_file(name):
    model = load_model(model_path(name))
    runs = random_inputs([model.main.tensors[i] for i in model.main.inputs], 1)
    before, after = (run_tflm(data, runs) for data in (model.data, write_model(model)))
    assert plain(after.outputs) == plain(before.outputs)
    assert after.head == before.head


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
def test_fields_that_the_reader_skips_survive(identifier):
    b = Builder()
    segments = table("Uint8Vector", values=[0, 1, 2])
    levels = [
        table("DimensionMetadata", dense_size=16),
        table("DimensionMetadata", format=1, array_segments_type=3, array_segments=segments),
    ]
    sparsity = table("SparsityParameters", traversal_order=[0, 1], dim_metadata=levels)
    data = b.input((2, 2), "int8", 0.5, 3, has_rank=True)
    b.graph.tensors[0].quantization.min = [-1.5]
    b.constant([1.0, 2.0], "float32", sparsity=sparsity)
    b.tensor((), "variant", variant_tensors=[table("VariantSubType", shape=[3], type=9)])
    op = b.op("LOCAL_RESPONSE_NORMALIZATION", [data], [b.output((2, 2))], radius=8, beta=0.75)
    op.mutatingVariableInputs, op.debugMetadataIndex = [True], 4
    second = b.op("STABLEHLO_PAD", [data], [b.output((2, 2))])
    second.builtinOptions2Type = 15
    second.builtinOptions2 = table("StablehloPadOptions", edge_padding_low=[1, 2**40])
    b.metadata("note", b"hello")
    b.model.metadataBuffer = [1]
    old = b.build(identifier)
    assert unpacked(assert_survives(old).data) == unpacked(old)


class FutureOptions:
    """A number, a string, a vector and a table, in slots from `first` on."""

    def __init__(self, first):
        self.first = first

    def Pack(self, builder):
        text, vector = builder.CreateString("future"), builder.CreateNumpyVector(np.arange(3))
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(0, text, 0)
        inner = builder.EndObject()
        builder.StartObject(self.first + 3)
        builder.PrependInt32Slot(self.first, 24, 0)
        builder.PrependUOffsetTRelativeSlot(self.first + 1, vector, 0)
        builder.PrependUOffsetTRelativeSlot(self.first + 2, inner, 0)
        return builder.EndObject()


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
@pytest.mark.parametrize(("tag", "first"), [(200, 0), (9, 4)], ids=["table", "fields"])
def test_options_of_a_newer_schema_survive_an_edit(identifier, tag, first):
    b = Builder()
    op = b.op("SOFTMAX", [b.input((1, 4))], [b.output((1, 4))])
    op.builtinOptionsType, op.builtinOptions = tag, FutureOptions(first)
    b.random_constant((5000,))
    old = b.build(identifier)
    new = renumbered(renumbered(old))
    written = Flatbuffer(new).root().tables(2)[0].tables(3)[2]
    options = written.table(4)
    assert (written.scalar(3, "B"), options.scalar(first, "i")) == (tag, 24)
    assert options.array(first + 1, "q").tolist() == [0, 1, 2]
    assert options.extent(first + 1, 8)[0] % 8 == 0
    assert options.table(first + 2).string(0) == "future"
    assert len(new) < len(old) + 2000


def with_root_field(monkeypatch, slot, add):
    import circle_schema.v0_10.circle.Model as generated

    model, builder = ModelT.InitFromPackedBuf(INT8.read_bytes()), flatbuffers.Builder()
    vector = builder.CreateNumpyVector(np.arange(3, dtype=np.int32))

    def start_with_more(packer):
        packer.StartObject(12)
        getattr(packer, add)(slot, 7 if add == "PrependUint32Slot" else vector, 0)

    with monkeypatch.context() as patch:
        patch.setattr(generated, "ModelStart", start_with_more)
        builder.Finish(model.Pack(builder), b"TFL3")
    return load_model(builder.Output())


def test_a_newer_root_field_survives_or_is_refused(monkeypatch):
    def root(*field):
        return Flatbuffer(write_model(with_root_field(monkeypatch, *field))).root()

    assert root(11, "PrependUint32Slot").scalar(11, "I") == 7
    assert root(9, "PrependUOffsetTRelativeSlot").integers(9) == (0, 1, 2)
    with pytest.raises(ModelError, match="would lose"):
        root(11, "PrependUOffsetTRelativeSlot")


def test_an_appended_archive_survives():
    file = io.BytesIO(INT8.read_bytes())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "zero\none")
    new = renumbered(file.getvalue())
    assert zipfile.ZipFile(io.BytesIO(new)).read("labels.txt") == b"zero\none"
    with pytest.raises(ModelError, match="appended archive is damaged"):
        renumbered(file.getvalue().replace(b"zero\none", b"zero\nten"))


def test_buffers_are_aligned():
    root = Flatbuffer(write_model(load_model(INT8))).root()
    starts = [buffer.extent(0, 1)[0] for buffer in root.tables(4)]
    assert any(starts) and not any(start % 16 for start in starts)


def test_weights_after_the_flatbuffer_stay_there():
    b = Builder()
    weights = b.constant([0.0, 0.0], "float32")
    b.op("ADD", [b.input((2,)), weights], [b.output((2,))])
    b.model.buffers[1] = table("Buffer", offset=4096, size=8)
    new = assert_survives(b.build().ljust(4096, b"\0") + struct.pack("<2f", 1, 2))
    assert new.outside == {1}
    assert new.main.tensors[weights.index].values().tolist() == [1, 2]


def test_the_generated_builders_load_only_for_writing():
    program = (
        "import sys, microtwin.schema as s, microtwin.schema.writer as w;"
        f"model = s.load_model({str(INT8)!r});"
        "loaded = lambda: sorted({'tflite', 'circle_schema', 'flatbuffers'} & set(sys.modules));"
        "print(loaded()); w.write_model(model); print(loaded())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["[]", "['flatbuffers', 'tflite']"]


def test_a_model_is_pickled_with_its_inferred_shapes():
    b = Builder()
    b.op("NEG", [b.input((2, 3))], [b.output(())])
    interpreter = Interpreter(b.build())
    interpreter.prepare()
    for model in (interpreter.model, load_model(INT8)):
        assert (
            plain(pickle.loads(pickle.dumps(model))) == plain(copy.deepcopy(model)) == plain(model)
        )
    assert interpreter.model.main.tensors[1].shape == (2, 3)
    assert repr(interpreter.model) == "<Model of bytes: tflite, 1 operators>"
