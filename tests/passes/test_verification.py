import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.passes.verification import verify
from microtwin.schema import MicrotwinError, Op, load_model
from microtwin.schema.editor import Editor
from microtwin.tools.inputs import random_inputs
from support.networks import chain

MODEL = load_model(chain("abcd"))


def swap(index, opcode, *constants):
    def rewrite(model):
        editor, op = Editor(model), model.main.operators[index]
        with editor.main.replacing(op):
            copy = editor.main.tensor(model.main.tensors[0])
            editor.main.add(Op.RESHAPE, op.inputs, [copy], new_shape=copy.shape)
            editor.main.add(opcode, [copy, *map(editor.main.constant, constants)], op.outputs)
        return Rewrite.of(editor, [Change("swap", "", model.locate(0, op))])

    return rewrite


def verified(rewrite):
    return verify(MODEL, rewrite, load_device(None), random_inputs)


def test_chained_passes_speak_of_the_first_model():
    rewrite = swap(1, Op.ABS)(MODEL).then(swap(3, Op.ABS))
    assert [change.location.operator for change in rewrite.changes] == [1, 2]
    assert rewrite.origins.operators == ((0, 1, 1, 2, 2),)
    result = verified(rewrite)
    assert result.runs == 3 and len(load_model(result.graph.model.data).main.operators) == 5


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (swap(2, Op.NEG), "tensor 3 .*changes this tensor"),
        # The next RELU would hide this from the output.
        (swap(0, Op.MAXIMUM, np.float32([-9])), "tensor 1 .*changes this tensor"),
        (swap(1, Op.TILE, [1, 1]), "adds a finding"),
    ],
)
def test_a_wrong_rewrite_is_refused(rewrite, message):
    with pytest.raises(MicrotwinError, match=message):
        verified(rewrite(MODEL))


def test_right_layers_do_not_excuse_a_wrong_output():
    editor = Editor(MODEL)
    editor.main.outputs[:] = [0]
    with pytest.raises(MicrotwinError, match="changes output 0"):
        verified(Rewrite.of(editor))
