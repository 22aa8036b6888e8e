import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import Op, Padding, load_model
from microtwin.schema.editor import Editor
from microtwin.schema.writer import write_model
from support.builder import Builder
from support.digits import INT8
from support.networks import branchy, chain


def reread(editor):
    return load_model(write_model(editor.finish()[0]))


def test_a_replacement_runs_in_place_and_origins_lead_back():
    model = load_model(chain("abcd", 2))
    editor = Editor(model)
    graph, (_, second, third) = editor.main, model.main.operators
    with graph.replacing(second, third):
        doubled = graph.tensor(model.main.tensors[1])
        graph.add(Op.MUL, [1, graph.constant(np.float32([2, 3]))], [doubled], origin=second)
        graph.copy(third, [doubled])
    new, origins = editor.finish()
    assert [tensor.name for tensor in new.main.tensors] == ["a", "b", "d", "op1_0", "op1_1"]
    assert (origins.operators, origins.tensors) == (((0, 1, 2),), ((0, 1, 3, None, None),))
    assert origins.then(origins.identity(new)) == origins
    assert origins.surviving() == {0: 0, 1: 1, 3: 2}
    assert Interpreter(write_model(new)).run(np.float32([[1, 2]]))[0].tolist() == [[2, 6]]
    assert len(model.main.tensors) == 4 and model.data and not new.data


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
def test_changed_and_new_options_are_written(identifier):
    editor = Editor(load_model(INT8.read_bytes().replace(b"TFL3", identifier, 1)))
    op = next(op for op in editor.old.main.operators if op.opcode == Op.CONV_2D)
    with editor.main.replacing(op):
        flat = editor.main.tensor(editor.old.main.tensors[op.inputs[0]])
        editor.main.add(Op.RESHAPE, [op.inputs[0]], [flat], new_shape=flat.shape)
        editor.main.copy(op, [flat, *op.inputs[1:]], padding=Padding.VALID, stride_w=3)
    new = reread(editor)
    reshape, convolution = new.main.operators[op.index : op.index + 2]
    assert reshape.options == {"new_shape": flat.shape}
    assert convolution.options == {**op.options, "padding": 1, "stride_w": 3}
    assert new.data[4:8] == identifier


def test_signatures_follow_their_tensors_and_dropped_weights_leave_the_file():
    model = load_model(INT8)
    editor = Editor(model)
    op = next(op for op in model.main.operators if op.opcode == Op.FULLY_CONNECTED)
    weights = model.main.tensors[op.inputs[1]]
    with editor.main.replacing(op):
        negated = editor.main.constant(-weights.values(), weights.quantization)
        editor.main.copy(op, [op.inputs[0], negated, op.inputs[2]])
    new = reread(editor)
    assert bytes(weights.data) not in new.data and len(new.buffers) == len(model.buffers)
    assert tuple(new.signatures[0].outputs.values()) == new.main.outputs != model.main.outputs


def test_only_pruning_drops_a_tensor_that_never_had_a_user():
    b = Builder()
    b.tensor((3,))
    b.op("NEG", [b.input((1,))], [b.output((1,))])
    editor = Editor(load_model(b.build()))
    assert editor.finish()[1].tensors == ((0, 1, 2),)
    assert editor.finish(prune=True)[1].tensors == ((1, 2),)


def test_metadata_is_replaced_without_growth():
    model, sizes = load_model(INT8), []
    for content in (b"hello", b"12345", b"again"):
        editor = Editor(model)
        editor.metadata["note"] = content
        model = reread(editor)
        sizes.append(len(model.data))
        assert model.metadata["note"] == content
    assert len(set(sizes)) == 1


def test_metadata_that_an_edit_makes_wrong_is_dropped():
    editor = Editor(load_model(branchy(2)))
    names = ["OfflineMemoryAllocation", "ONE_op_table", "note"]
    editor.metadata |= dict.fromkeys(names, b"1234")
    editor = Editor(reread(editor))
    assert list(reread(editor).metadata) == names
    editor.main.reorder([0, 2, 1, 3, 4])
    assert list(reread(editor).metadata) == ["note"]
    assert editor.finish()[1].operators == ((0, 2, 1, 3, 4),)
