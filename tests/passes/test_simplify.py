"""The exact simplifications: fewer operators, and the same bits on the wheel."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest

from microtwin.passes import simplify_model
from microtwin.passes.verification import written
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.golden import check_golden, record_golden
from microtwin.tools.latency import predict_latency
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.cli import microtwin
from support.peers import needs_tflm, run_tflm
from support.repair_cases import CASES, NEW_S3
from support.shared import SHARED, needs_shared
from support.small_layers import VALID, convolution, data, ints, like
from support.splitting import assert_equal_on_the_wheel, bits

pytestmark = needs_tflm
SEEDS = range(int(os.environ.get("MICROTWIN_SEEDS", "2")) * 60)
FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
CHIP = "nrf52840"


def apply(b, name, x, *others, shape=None, to=None, **options):
    """One operator, whose output has the quantisation `to` or else that of `x`."""
    shape = x.shape if shape is None else shape
    y = b.tensor(shape, x.type, *to) if to else like(b, x, shape, False)
    b.op(name, [x, *others], [y], **options)
    return y


def transposed(b, x, order):
    return apply(b, "TRANSPOSE", x, ints(b, order), shape=np.take(x.shape, order))


def reshaped(b, x, shape):
    return apply(b, "RESHAPE", x, ints(b, shape), shape=shape)


def padded(b, x, pads):
    return apply(b, "PAD", x, ints(b, pads), shape=x.shape + np.sum(pads, 1))


def conv(b, x, size=1, channels=4, **options):
    return convolution(b, x, (size, size), channels, output=False, **options)


def silu(b, x):
    return apply(b, "MUL", x, apply(b, "LOGISTIC", x, to=(1 / 256, -128)), to=(x.scale / 2, -110))


def optimized(b, *outputs, **flags):
    """The names of the operators and the report, once the wheel has given the original's bits."""
    b.graph.outputs += [tensor.index for tensor in outputs]
    model = b.build()
    result = optimize_model(model, time_limit=0, **flags)
    assert_equal_on_the_wheel(model, result.data, [b.sample(), b.sample()])
    return [op.name for op in load_model(result.data).main.operators], result.report


def random_step(b, x, earlier):
    rank, kind = len(x.shape), b.integer(0, 11)
    alike = [t for t in earlier if t.shape == x.shape]
    scale = b.quantization(x.type, 0.02, 0.1)
    if kind < 3 and rank > 1:
        return transposed(b, x, b.choice(FIRST, LAST) if rank == 4 else b.rng.permutation(rank))
    if kind == 3:
        shape = [extent for extent in x.shape if extent > 1] or [1]
        if b.integer(0, 3) == 0:
            shape[:2] = [int(np.prod(shape[:2]))]
        for _ in range(b.integer(0, 4 - len(shape))):
            shape.insert(b.integer(0, len(shape)), 1)
        return reshaped(b, x, shape)
    if kind == 4:
        return apply(b, "RELU", x, to=b.choice(scale, None, None))
    if kind == 5:
        return apply(b, "RELU6", x)
    if kind == 6:
        shape = [b.choice(1, extent) for extent in x.shape][b.integer(0, rank - 1) :]
        other = b.choice(*alike, b.random_constant(shape, x.type, *scale))
        return apply(
            b, b.choice("ADD", "SUB", "MUL"), x, other, to=scale, fused_activation_function=0
        )
    if kind == 7 and rank == 4:
        x = padded(b, x, [[0, 0], [1, b.choice(1, 1, 2)], [1, 1], [0, 0]])
        return conv(b, x, 3, 3, padding=VALID, stride=b.integer(1, 2))
    if kind == 8:
        return padded(b, x, b.rng.integers(0, 2, (rank, 2)) * (np.array(x.shape)[:, None] > 1))
    if kind == 9 and np.prod(x.shape) < 500:
        axis = b.integer(1, rank) % rank
        shape = [extent * (1 + (a == axis)) for a, extent in enumerate(x.shape)]
        return apply(b, "CONCATENATION", x, x, shape=shape, axis=axis - b.choice(0, rank))
    if kind == 10 and rank > 1:
        axis, keeps = b.integer(0, rank - 1), b.choice(False, True)
        shape = np.empty(x.shape).max(axis, keepdims=keeps).shape
        return apply(b, "REDUCE_MAX", x, ints(b, [axis]), shape=shape, keep_dims=keeps)
    return apply(b, "TANH", x, to=scale and (1 / 128, 0))


@cache
def random_network(seed):
    b = Builder(seed)
    tensors = [
        data(b, (1, *(b.integer(2, 4) for _ in range(3))), b.choice("int8", "int8", "float32"))
    ]
    for _ in range(b.integer(2, 5)):
        wraps = len(tensors[-1].shape) == 4 and b.choice(False, True)
        tensors += [transposed(b, tensors[-1], FIRST)] if wraps else []
        for _ in range(b.integer(1, 3)):
            tensors.append(random_step(b, tensors[-1], tensors))
        tensors += (
            [transposed(b, tensors[-1], LAST)] if wraps and len(tensors[-1].shape) == 4 else []
        )
    b.graph.outputs += sorted({t.index for t in (b.choice(*tensors[1:]), tensors[-1])})
    model = b.build()
    return model, [b.sample()], simplify_model(load_model(model))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_keeps_its_outputs_and_each_surviving_tensor(seed):
    model, runs, rewrite = random_network(seed)
    new = written(rewrite.model)
    made = {index for op in new.main.operators for index in op.outputs}
    pairs = {n: old for old, n in rewrite.origins.surviving().items() if n in made}
    before, after = run_tflm(model, runs, pairs.values()), run_tflm(new.data, runs, pairs)
    np.testing.assert_equal(after.outputs, before.outputs)
    np.testing.assert_equal(list(after.traces[0].values()), list(before.traces[0].values()))
    assert len(new.main.operators) <= len(load_model(model).main.operators)


def test_the_random_networks_reach_the_rules():
    seen = Counter(change.name for seed in SEEDS for change in random_network(seed)[2].changes)
    assert min(seen[name] for name in ("fuse-activation", "layout", "same-padding")) >= 3


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_the_default_costs_no_arena_no_instructions_and_no_operator(seed):
    model, runs, _ = random_network(seed)
    result = optimize_model(model, device=CHIP, time_limit=0)
    report = result.report
    assert report.after.minimum <= report.before.minimum and not report.new_operators
    assert report.costs_after.instructions <= report.costs_before.instructions
    np.testing.assert_equal(run_tflm(result.data, runs).outputs, run_tflm(model, runs).outputs)


def test_transposes_cancel_and_activations_fuse_through_them():
    b = Builder()
    x = data(b, (1, 8, 12, 12))
    for activation in ("RELU", "RELU6"):
        x = apply(b, activation, transposed(b, conv(b, transposed(b, x, LAST)), FIRST))
    assert optimized(b, x)[0] == ["TRANSPOSE", "CONV_2D", "CONV_2D", "TRANSPOSE"]


def test_a_residual_block_in_channels_first_loses_its_transposes():
    b = Builder()
    x = transposed(b, conv(b, data(b, (1, 6, 5, 3))), FIRST)
    y = silu(b, transposed(b, conv(b, transposed(b, x, LAST), 3), FIRST))
    total = apply(b, "ADD", x, y, fused_activation_function=0)
    names, _ = optimized(b, conv(b, transposed(b, total, LAST)))
    assert names == ["CONV_2D", "CONV_2D", "LOGISTIC", "MUL", "ADD", "CONV_2D"]


def test_a_relu_that_rescales_is_not_fused_but_runs_after_the_pool():
    b = Builder()
    x = conv(b, transposed(b, transposed(b, data(b, (1, 1, 16, 3)), FIRST), LAST))
    x = apply(b, "RELU", x, to=(x.scale / 1.84, -128))
    window = {"filter_height": 1, "filter_width": 2, "stride_h": 1, "stride_w": 2}
    x = apply(b, "MAX_POOL_2D", x, shape=(1, 1, 8, 4), **window)
    x = reshaped(b, transposed(b, x, FIRST), (1, 4, 8))
    x = apply(b, "MEAN", x, ints(b, [2]), shape=(1, 4, 1), keep_dims=True)
    assert optimized(b, x)[0] == ["CONV_2D", "MAX_POOL_2D", "RELU", "RESHAPE", "MEAN", "RESHAPE"]


def test_constants_are_computed_once_and_dead_operators_go():
    b = Builder()
    x = data(b, (2, 3), "float32")
    apply(b, "NEG", x)
    y = apply(b, "ADD", x, apply(b, "ABS", b.random_constant((2, 3))))
    names, report = optimized(b, y)
    assert names == ["ADD"] and report.after.minimum < report.before.minimum


def test_a_kept_tensor_survives_and_no_simplify_keeps_all():
    def build():
        b = Builder()
        x = conv(b, data(b, (1, 4, 4, 3)))
        return b, x, apply(b, "RELU", x)

    b, inner, y = build()
    assert optimized(b, y, keep=[inner.index])[0] == ["CONV_2D", "RELU"]
    for simplify, count in ((False, 2), (True, 1)):
        b, _, y = build()
        assert len(optimized(b, y, simplify=simplify)[0]) == count


def strided_as_pytorch_pads(b):
    x = conv(b, data(b, (1, 48, 48, 8)), 1, 32)
    x = padded(b, x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    x = conv(b, x, 3, 32, depthwise=True, stride=2, padding=VALID)
    return conv(b, conv(b, x, 3, 32), 3, 32)


def test_a_kernel_grows_to_fold_a_pad_unless_a_library_may_get_that_wrong():
    b = Builder(3)
    names, report = optimized(b, strided_as_pytorch_pads(b), device=CHIP)
    assert "PAD" not in names and report.after.minimum < 0.67 * report.before.minimum
    assert "esp32-s3" in report.safe_for
    b = Builder(3)
    names, report = optimized(b, strided_as_pytorch_pads(b))
    assert "PAD" in names and any("pass --device" in warning for warning in report.warnings)


@pytest.mark.parametrize("device", [None, NEW_S3])
def test_a_repair_is_not_undone(device):
    b = Builder()
    CASES["layer-uneven"].build(b)
    result = optimize_model(fix_model(b.build(), NEW_S3).data, device=device, time_limit=0)
    report = check_model(result.data, NEW_S3)
    assert not report.blockers and not report.warnings


def hard_swish(b, x):
    return apply(b, "HARD_SWISH", x, to=(x.scale / 2, -110))


def spelt_prelu(b, x):
    slopes = b.random_constant((x.shape[-1],), "int8", 0.004, 0)
    negated = apply(b, "MUL", x, b.constant(-100, "int8", 0.01, 0), to=(x.scale, 0))
    below = apply(b, "MUL", apply(b, "RELU", negated), slopes, to=(x.scale / 2, 3))
    return apply(b, "ADD", apply(b, "RELU", x), below, to=(x.scale, -20))


@pytest.mark.parametrize("chain", [silu, hard_swish, spelt_prelu])
def test_faster_makes_one_table_of_a_chain_in_tiles(chain):
    b = Builder(1)
    x = conv(b, data(b, (1, 32, 32, 3)), 1, 16)
    names, report = optimized(b, chain(b, x), faster=True)
    assert set(names) == {"CONV_2D", "SLICE", "CAST", "ADD", "GATHER", "CONCATENATION"}
    assert report.costs_after.instructions < report.costs_before.instructions
    assert report.after.head <= 3 * np.prod(x.shape)


def test_faster_stays_within_ram_and_leaves_a_cheap_function_alone():
    def run(**flags):
        b = Builder(1)
        x = conv(b, silu(b, conv(b, data(b, (1, 16, 16, 3)), 1, 8)), 1, 8)
        return optimized(b, apply(b, "RELU6", apply(b, "MAXIMUM", x, x)), device=CHIP, **flags)

    tight = run(inplace=True)[1].after.minimum
    names, report = run(faster=True, ram=tight)
    assert "LOGISTIC" in names and report.after.minimum <= tight
    names, report = run(faster=True, ram=4 * tight)
    assert "LOGISTIC" not in names and "MAXIMUM" in names and report.fits


def test_latency_names_each_saving_and_its_command(tmp_path):
    b = Builder(1)
    x = transposed(b, transposed(b, conv(b, data(b, (1, 16, 16, 3))), FIRST), LAST)
    b.graph.outputs.append(silu(b, x).index)
    (tmp_path / "a.tflite").write_bytes(b.build())
    report = predict_latency(b.build(), CHIP)
    layout, table = (
        next(line for line in report.advice if word in line) for word in ("transposes", "tables")
    )
    assert layout.startswith(f"microtwin optimize --device {CHIP} can")
    command, flags = table.split(" can ")[0].split()[1], table.split(" can ")[0].split()[2:]
    done = microtwin(
        command, tmp_path / "a.tflite", "-o", tmp_path / "b.tflite", *flags, "--json"
    ).json
    promised = sum(float(line.split("saves ")[1].split("%")[0]) for line in (layout, table))
    saved = 100 * (1 - done["costs_after"]["instructions"] / report.instructions)
    assert saved == pytest.approx(promised, abs=1.5)


@needs_shared
@pytest.mark.parametrize(
    ("name", "faster", "most"),
    [
        ("waste", False, {"TRANSPOSE": 2, "RELU": 0}),
        ("onnx2tf_har", False, {"TRANSPOSE": 0}),
        ("litert_torch_mbv2", False, {"PAD": 3}),
        ("dear_activation", True, {"LOGISTIC": 0, "MUL": 0}),
    ],
)
def test_the_reported_waste(name, faster, most):
    model = load_model(SHARED / "open_faults" / f"{name}.tflite")
    new = optimize_model(model, device=CHIP, faster=faster, time_limit=0).data
    counts = Counter(op.name for op in load_model(new).main.operators)
    assert {name: counts[name] for name in most} == most
    shape = model.main.tensors[model.main.inputs[0]].shape
    runs = [[np.random.default_rng(0).integers(-128, 128, shape, np.int8)]]
    assert bits(run_tflm(new, runs).outputs) == bits(run_tflm(model.data, runs).outputs)


@pytest.mark.parametrize("flags", [{}, {"faster": True}, {"strip": True}])
def test_a_golden_of_the_original_checks_the_layers_that_survive(flags):
    b = Builder(1)
    x = apply(b, "RELU", transposed(b, conv(b, data(b, (1, 16, 16, 3))), FIRST))
    b.graph.outputs.append(silu(b, conv(b, transposed(b, x, LAST), 3, 8)).index)
    golden = record_golden(b.build(), [b.sample()], layers=True)
    result = optimize_model(b.build(), time_limit=0, **flags)
    assert result.report.costs_after.instructions < result.report.costs_before.instructions
    report = check_golden(result.data, golden)
    assert report.passed and 1 < report.layers_compared < len(golden.layers)
