"""The real models that TFLM refuses, against the reference kernels of LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, Kernel, Verdict, register_kernel
from microtwin.interpreter.backends.numpy.dispatch import prepare
from microtwin.schema import ModelError, Op
from microtwin.tools.common.feeding import Feeder
from support.compare import CONFIGURATIONS, assert_all_equal, random_runs
from support.networks import edited
from support.peers import needs_tflm, run_litert, run_tflm
from support.shared import MODELS, TFLM_MODELS, model_path, needs_shared

pytestmark = needs_shared

REFUSED = {"person_detect_vela": "ethos-u.*before the NPU", "mdrnn_flex": "Flex.*SELECT_TF_OPS"}
RECURRENT = "lstm_unrolled_int8"
OTHERS = [name for name in MODELS if name not in (*TFLM_MODELS, *REFUSED, RECURRENT)]


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_operator_and_the_way_out(name):
    with pytest.raises(ModelError, match=REFUSED[name]):
        Interpreter(model_path(name)).prepare()


@pytest.mark.parametrize("name", OTHERS)
def test_outputs_equal_litert(name):
    probe = Interpreter(model_path(name))
    assert Verdict.TFLM_REFUSES in {finding.verdict for finding in probe.findings}
    runs = random_runs(probe, 3)
    expected = run_litert(probe.model.data, runs).outputs
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(model_path(name), **configuration)
        for inputs, outputs in zip(runs, expected, strict=True):
            assert_all_equal(interpreter.run(*inputs), outputs, str(configuration))


def test_each_recurrent_layer_equals_litert_but_for_a_step_in_dense_ones():
    interpreter = Interpreter(model_path(RECURRENT))
    operators, runs = interpreter.model.main.operators, random_runs(interpreter, 3)
    answer = run_litert(interpreter.model.data, runs, [i for op in operators for i in op.outputs])
    for inputs, expected in zip(runs, answer.traces, strict=True):
        _, found = Feeder(interpreter).trace(inputs, expected)
        for op in operators:
            error = max(np.abs(found[i].astype(float) - expected[i]).max() for i in op.outputs)
            assert error <= (op.opcode == Op.FULLY_CONNECTED), op


def test_with_litert_s_rounding_in_dense_layers_the_recurrent_model_equals_it():
    class RoundingOnce(Kernel):
        def configure(self, node):
            total, stage = node.weighted_sum, node.weighted_sum.requantization
            once = replace(stage, multiplier=replace(stage.multiplier, rounding="single"))
            product = replace(node.primitive, sum=replace(total, requantization=once))
            self.execute = prepare(product, node)

    register_kernel("FULLY_CONNECTED", "once", RoundingOnce)
    interpreter = Interpreter(model_path(RECURRENT), target="once")
    runs = random_runs(interpreter, 3)
    for inputs, expected in zip(
        runs, run_litert(interpreter.model.data, runs).outputs, strict=True
    ):
        np.testing.assert_array_equal(interpreter.run(*inputs), expected)


@needs_tflm
def test_the_recurrent_model_equals_tflm_once_its_fill_has_a_stored_shape():
    probe = Interpreter(model_path(RECURRENT))
    (fill,) = (op for op in probe.model.main.operators if op.opcode == Op.FILL)

    def store_shape(b):
        shape = b.constant(probe.model.main.tensors[fill.outputs[0]].shape, "int32")
        b.graph.operators[fill.index].inputs = [shape.index, fill.inputs[1]]

    runs = random_runs(probe, 3)
    expected = run_tflm(edited(probe.model.data, store_shape), runs).outputs
    for configuration in CONFIGURATIONS:
        interpreter = Interpreter(model_path(RECURRENT), **configuration)
        np.testing.assert_array_equal([interpreter.run(*inputs) for inputs in runs], expected)
