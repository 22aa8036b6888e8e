"""Reading both formats, the oddities of real files, and each kind of damage."""

import dataclasses
import struct

import flatbuffers
import numpy as np
import pytest

from microtwin.schema import Limits, ModelError, Op, load_model
from support.builder import Builder, table
from support.shared import MODELS, model_path, needs_shared

tflite = pytest.importorskip("ai_edge_litert.schema_py_generated")


def dense():
    b = Builder()
    weights = b.constant([[1, 2], [3, 4], [5, 6]], "int8", [0.5, 0.25, 1], 0, name="weights")
    operands = [b.input((1, 2), "int8", 0.5, -1), weights, None]
    b.op("FULLY_CONNECTED", operands, [b.output((1, 3), "int8", 1.0)], keep_num_dims=True)
    return b


@pytest.mark.parametrize(("identifier", "format"), [(b"TFL3", "tflite"), (b"CIR0", "circle")])
def test_both_formats_give_the_same_model(identifier, format):
    b = dense()
    b.metadata("note", b"hello")
    model = load_model(b.build(identifier))
    (op,), weights = model.main.operators, model.main.tensors[0]
    assert (model.format, bytes(model.metadata["note"])) == (format, b"hello")
    assert (op.name, op.inputs, op.options.keep_num_dims) == ("FULLY_CONNECTED", (1, 0, -1), True)
    assert weights.values().tolist() == [[1, 2], [3, 4], [5, 6]]
    assert weights.quantization.scales.tolist() == [0.5, 0.25, 1]


def test_a_model_is_immutable_and_its_weights_are_views():
    model = load_model(dense().build())
    values = model.main.tensors[0].values()
    assert np.shares_memory(values, np.frombuffer(model.data, np.uint8))
    assert not values.flags.writeable
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.main.tensors[0].name = "other"
    with pytest.raises(TypeError):
        model.metadata["new"] = b""


def test_buffers_after_the_flatbuffer():
    b = dense()
    b.model.buffers[1] = table("Buffer", offset=4096, size=6)
    model = load_model(b.build().ljust(4096, b"\0") + bytes(range(6)))
    assert model.main.tensors[0].values().ravel().tolist() == list(range(6))
    with pytest.raises(ModelError, match="truncated"):
        load_model(b.build())


@pytest.mark.parametrize(
    ("narrow", "wide", "opcode"),
    [(9, 0, 9), (0, 9, 9), (127, 150, Op.GELU), (-2, 0, Op.INSTANCE_NORM), (-5, -5, Op.GRU)],
)
def test_either_opcode_field_may_be_the_only_one(narrow, wide, opcode):
    b = dense()
    b.model.operatorCodes = [
        table("OperatorCode", deprecated_builtin_code=narrow, builtin_code=wide)
    ]
    assert load_model(b.build(b"CIR0")).main.operators[0].opcode == opcode


def test_slot_10_of_a_tensor_depends_on_the_format():
    b = dense()
    b.graph.tensors[0].compressionType = 1
    assert load_model(b.build(b"CIR0")).main.tensors[0].encoding == "Huffman-coded"
    assert "external" in load_model(b.build()).main.tensors[0].encoding


def test_oddities_of_real_files():
    b = dense()
    b.graph.tensors[1].quantization = table("QuantizationParameters", min=[0.0], max=[1.0])
    b.graph.tensors[2].shape = None
    b.graph.tensors[2].name = b"caf\xe9"
    b.graph.operators[0].builtinOptions = None
    _, source, result = (model := load_model(b.build())).main.tensors
    assert (source.quantization, result.shape, result.name) == (None, (), "caf\ufffd")
    assert not model.main.operators[0].options.keep_num_dims


def set_field(pick, name, value):
    return lambda b: setattr(pick(b), name, value)


def tensor(index):
    return lambda b: b.graph.tensors[index]


def operator(b):
    return b.graph.operators[0]


def cycle(b):
    b.op("NEG", [b.output((1,))], [loose := b.tensor((1,))])
    b.op("NEG", [loose], [dataclasses.replace(loose, index=loose.index - 1)])


def recursion(b):
    callee = b.subgraph()
    b.op("CALL_ONCE", [], [], init_subgraph_index=callee.index)
    callee.op("CALL_ONCE", [], [], init_subgraph_index=b.index)


def nested_calls(depth, fan_out):
    def damage(b):
        for _ in range(depth):
            callee = b.subgraph()
            for _ in range(fan_out):
                b.op("CALL_ONCE", [], [], init_subgraph_index=callee.index)
            b = callee

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (set_field(tensor(0), "buffer", 9), "tensor 0 .*buffer 9, but there are 2"),
        (set_field(tensor(0), "shape", [3, 3]), "takes 9 bytes, but its buffer has 6"),
        (set_field(tensor(1), "shape", [1, -2]), "negative shape"),
        (set_field(tensor(1), "shape", [-1, 2]), "negative shape"),
        (set_field(tensor(1), "shape", [65536, 65536]), "overflows"),
        (set_field(tensor(1), "shape", [1] * 99), "rank 99"),
        (set_field(tensor(1), "type", 99), "unknown type code 99"),
        (set_field(lambda b: tensor(0)(b).quantization, "zeroPoint", [0, 0]), "2 zero points"),
        (set_field(operator, "inputs", [1, 7]), "operator 0 .*tensor 7, but there are 3"),
        (set_field(operator, "outputs", [-1]), "tensor -1"),
        (set_field(operator, "outputs", [1]), "both an input and a result"),
        (set_field(operator, "opcodeIndex", 4), "operator code 4"),
        (set_field(lambda b: b.graph, "outputs", [3]), "tensor 3, but there are 3"),
        (set_field(lambda b: b.model, "subgraphs", []), "no subgraph"),
        (lambda b: b.op("CALL_ONCE", [], [], init_subgraph_index=5), "calls subgraph 5"),
        (cycle, "cycle"),
        (recursion, "recursively"),
        (nested_calls(40, 1), "depth of subgraph calls"),
        (nested_calls(10, 10), "operators with calls inlined"),
    ],
)
def test_damage_is_named(damage, message):
    b = dense()
    damage(b)
    with pytest.raises(ModelError, match=message):
        load_model(b.build())


def test_no_truncation_gives_another_error():
    data = dense().build()
    refused = 0
    for size in range(len(data)):
        try:
            load_model(data[:size])
        except ModelError:
            refused += 1
    assert refused >= len(data) - 16  # Only padding can go.


def test_many_tables_that_point_at_one_large_vector():
    packer = flatbuffers.Builder()
    name = packer.CreateString("x" * 100_000)
    tflite.TensorStart(packer)
    tflite.TensorAddName(packer, name)
    one_tensor = tflite.TensorEnd(packer)

    def repeated(offset, count):
        packer.StartVector(4, count, 4)
        for _ in range(count):
            packer.PrependUOffsetTRelative(offset)
        return packer.EndVector()

    tensors = repeated(one_tensor, 50_000)
    tflite.SubGraphStart(packer)
    tflite.SubGraphAddTensors(packer, tensors)
    subgraphs = repeated(tflite.SubGraphEnd(packer), 1)
    tflite.ModelStart(packer)
    tflite.ModelAddSubgraphs(packer, subgraphs)
    packer.Finish(tflite.ModelEnd(packer), b"TFL3")
    with pytest.raises(ModelError, match="many tables point at the same"):
        load_model(bytes(packer.Output()))


def test_a_root_offset_past_the_end():
    with pytest.raises(ModelError, match="truncated or damaged"):
        load_model(struct.pack("<I", 2**32 - 1) + dense().build()[4:])


@pytest.mark.parametrize("limit", ["file_bytes", "tensors", "operators"])
def test_limits_refuse_and_say_how_to_adjust(limit):
    b = dense()
    b.op("NEG", [b.input((1,))], [b.output((1,))])
    with pytest.raises(ModelError, match=f"over the limit of 1.*--limit {limit}=N"):
        load_model(b.build(), limits=Limits(**{limit: 1}))


@needs_shared
@pytest.mark.parametrize("name", MODELS)
def test_real_models_read_as_the_generated_bindings_read_them(name):
    ours = load_model(model_path(name))
    theirs = tflite.ModelT.InitFromPackedBuf(ours.data)
    for subgraph, expected in zip(ours.subgraphs, theirs.subgraphs, strict=True):
        for found, wanted in zip(subgraph.tensors, expected.tensors, strict=True):
            assert found.shape == tuple(() if wanted.shape is None else wanted.shape)
            if found.data is not None:
                assert found.data == theirs.buffers[wanted.buffer].data.tobytes()
            if found.quantization:
                assert np.array_equal(found.quantization.scales, wanted.quantization.scale)
        for found, wanted in zip(subgraph.operators, expected.operators or (), strict=True):
            assert found.inputs == tuple(() if wanted.inputs is None else wanted.inputs)
            for field, value in found.options.items() if wanted.builtinOptions else ():
                first, *rest = field.split("_")
                stored = getattr(wanted.builtinOptions, first + "".join(map(str.title, rest)))
                if isinstance(value, int | float):
                    assert value == stored, (found.name, field)
