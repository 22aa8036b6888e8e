"""The stand-ins behave as the real classes do."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, MicrotwinError, litert, tflm
from support import drop_in_script
from support.builder import Builder, table
from support.compare import assert_equal
from support.digits import INT8
from support.peers import needs_tflm

POOL = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}


def sign(b, key):
    def ports(prefix, indices):
        named = enumerate(indices)
        return [table("TensorMap", name=f"{prefix}{n}", tensor_index=i) for n, i in named][::-1]

    inputs, outputs = ports("in", b.graph.inputs), ports("out", b.graph.outputs)
    signature = table(
        "SignatureDef", signature_key=key, subgraph_index=b.index, inputs=inputs, outputs=outputs
    )
    b.model.signatureDefs = [*(b.model.signatureDefs or ()), signature]


def quantised():
    b = Builder()
    image = b.input((1, 4, 4, 2), "int8", 0.5, -3, shape_signature=[-1, 4, 4, 2], name="image")
    weights = b.constant(np.ones((3, 1, 1, 2)), "int8", [1, 2, 4], 0, name="weights")
    bias = b.constant([0, 1, 2], "int32", [0.5, 1, 2], 0)
    sums = b.tensor((1, 4, 4, 3), "int8", 0.5, -128)
    b.op("CONV_2D", [image, weights, bias], [sums], stride_h=1, stride_w=1)
    b.op("MAX_POOL_2D", [sums], [b.output((1, 2, 2, 3), "int8", 0.5, -128)], **POOL)
    sign(b, "serving_default")
    return b.build()


def two_signatures():
    b = Builder()
    other = b.subgraph()
    for builder, key, name in ((b, "largest", "MAX_POOL_2D"), (other, "mean", "AVERAGE_POOL_2D")):
        image = builder.input((1, 4, 4, 1))
        for _ in range(2):
            builder.op(name, [image], [builder.output((1, 2, 2, 1))], **POOL)
        sign(builder, key)
    return b.build()


def resource_variable():
    b = Builder()
    x, before, after = b.input((1, 3)), b.tensor((1, 3)), b.output((1, 3))
    start = b.subgraph()
    handles = [builder.tensor((), "resource") for builder in (b, start)]
    b.op("CALL_ONCE", [], [], init_subgraph_index=start.index)
    for builder, handle in zip((b, start), handles, strict=True):
        builder.op("VAR_HANDLE", [], [handle], container="", shared_name="total")
    start.op("ASSIGN_VARIABLE", [handles[1], start.constant([[5, 6, 7]], "float32")], [])
    b.op("READ_VARIABLE", [handles[0]], [before])
    b.op("ADD", [before, x], [after], fused_activation_function=0)
    b.op("ASSIGN_VARIABLE", [handles[0], after], [])
    return b.build()


def variable_tensor():
    b = Builder()
    x, features, times = b.input((1, 3)), b.random_constant((2, 3)), b.random_constant((2, 4))
    operands = [x, features, times, b.random_constant((2,)), b.tensor((1, 8), is_variable=True)]
    b.op("SVDF", operands, [b.output((1, 2))], rank=1)
    return b.build()


def assert_same(ours, theirs, where):
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}/{position}")
    elif isinstance(theirs, np.ndarray):
        assert ours.shape == theirs.shape, where
        assert_equal(ours, theirs, where)
    else:
        assert ours == theirs, where


@pytest.mark.parametrize("make", [quantised, two_signatures, resource_variable, variable_tensor])
@pytest.mark.parametrize(
    ("script", "ours", "real"),
    [
        ("litert", litert, "ai_edge_litert.interpreter"),
        pytest.param("tflm", tflm, "tflite_micro.python.tflite_micro.runtime", marks=needs_tflm),
    ],
    ids=["litert", "tflm"],
)
def test_the_same_script_sees_the_same(script, ours, real, make, tmp_path):
    assert_same_as_real(script, ours, real, make, tmp_path)


def assert_same_as_real(script, ours, real, make, tmp_path):
    path, result = tmp_path / "model.tflite", tmp_path / "seen.pickle"
    path.write_bytes(make())
    command = [sys.executable, "-P", drop_in_script.__file__, script, real, path, result]
    subprocess.run(command, check=True)
    seen = dict(getattr(drop_in_script, script)(ours, str(path)))
    assert_same(seen, pickle.loads(result.read_bytes()), script)


def across_the_batch():
    b = Builder()
    x, axis = b.input((1, 3)), b.constant([0], "int32")
    b.op("MEAN", [x, axis], [b.output((1, 3))], keep_dims=True)
    sign(b, "serving_default")
    return b.build()


@pytest.mark.parametrize("make", [quantised, across_the_batch])
def test_a_resized_batch_is_as_in_litert(make, tmp_path):
    assert_same_as_real("litert_batches", litert, "ai_edge_litert.interpreter", make, tmp_path)


def test_a_model_with_its_batch_built_in_runs_once_for_each_sample():
    interpreter = litert.Interpreter(INT8)
    x = np.random.default_rng(0).integers(-128, 128, (5, 8, 8, 1), np.int8)
    interpreter.resize_tensor_input(0, x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    (output,), (expected,) = interpreter.get_output_details(), Interpreter(INT8).run_batch(x)
    assert output["shape"].tolist() == [5, 10]
    np.testing.assert_array_equal(
        interpreter.get_tensor(output["index"]), expected[:, 0], strict=True
    )


def test_other_resizing_is_refused():
    interpreter = litert.Interpreter(model_content=quantised())
    with pytest.raises(MicrotwinError, match=r"'image'.*cannot resize it to \[1, 8, 8, 2\]"):
        interpreter.resize_tensor_input(0, [1, 8, 8, 2])
    interpreter = litert.Interpreter(model_content=variable_tensor())
    interpreter.resize_tensor_input(0, [2, 3])
    with pytest.raises(RuntimeError, match="no state"):
        interpreter.allocate_tensors()


def test_like_the_wheel_the_stand_in_refuses_what_tflm_cannot_run():
    b = Builder()
    image = b.input((1, 2, 2, 1), "uint8", 1.0)
    b.op("MAX_POOL_2D", [image], [b.output((1, 1, 1, 1), "uint8", 1.0)], **POOL)
    with pytest.raises(RuntimeError, match="no legacy uint8"):
        tflm.Interpreter.from_bytes(b.build())
    with pytest.raises(RuntimeError, match="tensors alone need 80 bytes"):
        tflm.Interpreter.from_bytes(quantised(), arena_size=64)
