import numpy as np
from circle_schema.v0_10.circle.Model import ModelT

from microtwin.passes.stripping import strip
from microtwin.passes.verification import written
from microtwin.schema import load_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.digits import INT8
from support.peers import needs_tflm, run_tflm, run_xnnpack
from support.small_layers import convolution, data


def test_what_goes_and_what_stays():
    b = Builder()
    weights = b.rng.normal(size=(64, 64))
    b.constant(np.ones(500), "float32", name="unused")
    source, middle = b.input((1, 64), name="sound"), b.tensor((1, 64), name="inner")
    for given, result in ((source, middle), (middle, b.output((1, 64), name="scores"))):
        operands = [given, b.constant(weights, "float32", 0.5), None]
        b.op("FULLY_CONNECTED", operands, [result], keep_num_dims=True)
        b.graph.tensors[operands[1].index].quantization.min = [-1.0]
    b.metadata("min_runtime_version", b"2.0")
    b.model.description = "converted"
    rewrite = strip(load_model(b.build()))
    new = written(rewrite.model)
    assert [tensor.name for tensor in new.main.tensors] == ["sound", "", "scores", "", ""]
    assert rewrite.origins.tensors == ((1, 2, 3, 4, 5),)
    assert (dict(new.metadata), new.description, len(new.buffers)) == ({}, "", 2)
    assert ModelT.InitFromPackedBuf(new.data).subgraphs[0].tensors[3].quantization.min is None
    assert len(new.data) < weights.size * 4 + 1000


@needs_tflm
def test_the_stripped_file_keeps_its_signature_its_plan_and_its_outputs():
    old = load_model(INT8)
    new = load_model(optimize_model(old, strip=True, inplace=True, time_limit=0).data)
    runs = [[np.random.default_rng(0).integers(-128, 128, old.main.tensors[0].shape, np.int8)]]
    before, after = (run_tflm(model.data, runs) for model in (old, new))
    np.testing.assert_equal(after.outputs, before.outputs)
    assert after.head <= before.head and "OfflineMemoryAllocation" in new.metadata
    assert list(new.signatures[0].inputs) == list(old.signatures[0].inputs)
    assert len(new.data) < len(old.data)


def test_litert_with_its_defaults_gives_the_same_numbers():
    """Without bias scales, a convolution leaves XNNPACK for a kernel that rounds otherwise."""
    b = Builder(1)
    first = convolution(b, data(b, (1, 24, 24, 3)), (3, 3), 9, output=False)
    convolution(b, first, (3, 3), 7)
    old, runs = b.build(), [b.sample() for _ in range(4)]
    new = written(strip(load_model(old)).model)
    np.testing.assert_equal(run_xnnpack(new.data, runs).outputs, run_xnnpack(old, runs).outputs)
