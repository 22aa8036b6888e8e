"""Findings name the operand that is wrong, and give advice for the file's own converter."""

from dataclasses import replace

import numpy as np
import pytest

from microtwin.interpreter import Graph
from microtwin.schema import load_model
from support.builder import Builder


def dense(data, weights, bias):
    b = Builder()
    scale = {} if data == "float32" else {"scale": 0.5}
    operands = [
        b.input((1, 4), data, **scale),
        b.constant(np.ones((2, 4)), weights, 0.5),
        b.constant(np.ones(2), bias, 0.25),
    ]
    b.op("FULLY_CONNECTED", operands, [b.output((1, 2), data, **scale)], keep_num_dims=False)
    return load_model(b.build())


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (("int8", "int8", "int8"), "the bias is int8; it must be int32"),
        (("int16", "int8", "int16"), "the bias is int16; it must be int32 or int64"),
        (("int16", "int16", "int64"), "the weight tensor is int16; it must be int8 for TFLM"),
    ],
)
def test_a_type_error_names_one_operand(types, message):
    assert Graph(dense(*types)).findings[0].message == message


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"description": "MLIR Converted."}, "tf.lite"),
        ({"description": "onnx2tf flatbuffer_direct"}, "-oiqt"),
        ({"description": "TinyNeuralNetwork Converted."}, "PostQuantizer"),
        ({"metadata": {"keep_stablehlo_constant": b"true"}}, "ai-edge-quantizer"),
    ],
)
def test_advice_fits_the_converter(fields, word):
    (finding,) = Graph(replace(dense("float32", "int8", "float32"), **fields)).findings
    assert word in finding.fix
    assert ("tf.lite" in finding.fix) == (word == "tf.lite")
