"""`optimize --split` from end to end."""

from functools import cache

import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import as_graph
from microtwin.devices.findings import device_findings
from microtwin.interpreter import Interpreter
from microtwin.passes.planning.levels import read_assumptions
from microtwin.passes.splitting.tiles import TileWriter
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.golden import check_golden, record_golden
from microtwin.tools.optimize import optimize_model
from support.branching import branching_network
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.digits import FLOAT, INT8
from support.networks import with_negated_weights
from support.peers import needs_tflm
from support.shared import model_path, needs_shared
from support.small_layers import convolution, data, like
from support.splitting import assert_equal_on_the_wheel

M4 = "cortex-m4-cmsis-nn"
DEVICES = "cortex-m4", M4, "esp32-s3", "cortex-m55-cmsis-nn"


@cache
def split(model, **options):
    return optimize_model(model, split=True, **options)


@needs_tflm
@pytest.mark.parametrize("seed", [20, 21, 22, 32, 33, 43])
def test_a_generated_network_shrinks_and_stays_the_same(seed):
    (model, runs), device = branching_network(seed), DEVICES[seed % 4]
    result = split(model, device=device)
    report = result.report
    assert report.after.minimum < report.before.minimum
    assert report.costs_after.multiply_adds <= 1.1 * report.costs_before.multiply_adds
    assert_equal_on_the_wheel(model, result.data, runs)
    old, new = (check_model(version, device) for version in (model, result.data))
    assert len(new.blockers) + len(new.warnings) <= len(old.blockers) + len(old.warnings)


@needs_shared
@needs_tflm
@pytest.mark.parametrize(
    ("name", "most"), [("magic_wand", 0.5), ("person_detect", 0.7), ("unet_skips", 0.55)]
)
def test_real_models(name, most):
    path = model_path(name)
    result = split(path, device=M4)
    assert result.report.after.minimum <= most * result.report.before.minimum
    assert_equal_on_the_wheel(path.read_bytes(), result.data, random_runs(Interpreter(path), 2))


@needs_shared
def test_no_filter_grows_into_a_defect_and_a_float_input_is_named():
    """With 4x4 filters, as for the M4, the S3 gets this model wrong."""
    device = load_device("esp32-s3")
    result = split(model_path("mcunet_vww"), device=device.name)
    assert not device_findings(as_graph(result.data), device)
    assert read_assumptions(load_model(result.data)).build == device.build.name
    assert result.report.bound_by.kind == "input"
    assert result.report.int8_input_minimum < result.report.after.minimum


def test_the_report_and_the_page(tmp_path):
    output, page = tmp_path / "small.tflite", tmp_path / "page.html"
    result = microtwin("optimize", FLOAT, "--split", "-o", output, "--html", page)
    assert result.out.startswith("The arena on cortex-m4 shrinks from 9,680 to ")
    assert "Add AddConcatenation(), AddSlice() to your resolver." in result.out
    assert "searching" in result.err
    assert output.read_bytes() == split(FLOAT).data
    after = microtwin("memory", output, "--json").json["arena"]["minimum"]
    assert after == split(FLOAT).report.after.minimum
    assert all(f">{size:,}</td>" in page.read_text("utf-8") for size in (9680, after))


def test_nothing_gained_is_the_first_line(tmp_path):
    model = tmp_path / "model.tflite"
    model.write_bytes(branching_network(25)[0])
    result = microtwin("optimize", model, "--split", "-o", tmp_path / "same.tflite")
    assert (result.status, result.out.split(":")[0]) == (0, "Nothing gained")


def test_ram_takes_the_cheapest_rewrite_that_fits(tmp_path):
    model = branching_network(22)[0]
    smallest = split(model).report
    budget = (smallest.before.minimum + smallest.after.minimum) // 2
    enough = optimize_model(model, ram=budget).report
    assert enough.fits and smallest.after.minimum < enough.after.minimum <= budget
    assert enough.costs_after.operators < smallest.costs_after.operators
    assert not optimize_model(model, ram="1M").report.changes


def test_ram_out_of_reach_exits_1_with_the_best(tmp_path):
    output = tmp_path / "best.tflite"
    result = microtwin("optimize", FLOAT, "--ram", "2K", "-o", output)
    assert (result.status, result.out.startswith("Does not fit 2,048 bytes")) == (1, True)
    assert output.read_bytes() == split(FLOAT).data


def test_extra_work_bounds_the_multiply_adds():
    model = branching_network(21)[0]
    none, much = (split(model, extra_work=percent).report for percent in (0, 200))
    assert none.costs_after.multiply_adds <= none.costs_before.multiply_adds
    assert much.after.minimum < none.after.minimum


@pytest.mark.parametrize("flags", ["--split --extra-work -1", "--extra-work 5", "--ram lots"])
def test_bad_requests(tmp_path, flags):
    assert microtwin("optimize", FLOAT, *flags.split(), "-o", tmp_path / "x.tflite").status == 2
    assert not list(tmp_path.iterdir())


def test_nothing_is_written_over_a_kept_tensor():
    main = load_model(FLOAT).main
    inner = main.operators[2].outputs[0]
    result = optimize_model(FLOAT, split=True, keep=[main.tensors[inner].name], keep_inputs=True)
    model = Interpreter(result.data)
    assert result.report.kept == (*main.inputs, inner)
    placed = {b.key: (b, at) for b, at in zip(model.plan.buffers, model.plan.offsets, strict=True)}
    computed = [op.outputs[0] for op in model.model.main.operators if "CONV" in op.name]
    for old, new in zip(result.report.kept, result.report.kept_as, strict=True):
        assert model.model.main.tensors[new].name == main.tensors[old].name
        kept, start = placed[0, new]
        for later, at in (placed[0, index] for index in computed):
            assert later.first <= kept.first or not -later.size < at - start < kept.size


def test_a_better_plan_in_the_file_is_left_alone():
    overlapped = optimize_model(INT8, overlap=True, device="cortex-m4").data
    assert optimize_model(overlapped, split=True).data == overlapped


def test_planning_a_split_file_again_keeps_its_arena():
    again = optimize_model(split(FLOAT).data, inplace=True, strip=True).report
    assert again.after.minimum <= again.before.minimum


@pytest.mark.parametrize("strip", [False, True])
def test_a_golden_of_the_original_checks_the_layers_that_both_have(strip):
    model, runs = branching_network(22)
    golden, result = record_golden(model, runs, layers=True), split(model, strip=strip)
    report = check_golden(result.data, golden)
    assert report.passed and 1 < report.layers_compared < len(golden.layers)
    operators = load_model(result.data).main.operators
    first = next(op.index for op in operators if op.name == "CONV_2D")
    assert not check_golden(with_negated_weights(result.data, first), golden).passed


def test_a_far_slower_split_is_taken_only_if_the_budget_needs_it():
    """Each group of channels copies the input's windows anew."""
    b = Builder()
    data, wide = b.input((1, 32, 32, 1), "int8", 0.1), b.tensor((1, 32, 32, 16), "int8", 0.5)
    weights = b.random_constant((16, 5, 5, 1), "int8", 0.01)
    bias = b.random_constant((16,), "int32", 0.001)
    b.op("CONV_2D", [data, weights, bias], [wide], stride_h=1, stride_w=1)
    means = b.output((1, 16), "int8", 0.5)
    b.op("MEAN", [wide, b.constant([1, 2], "int32")], [means], keep_dims=False)
    usual = split(b.build(), device=M4).report
    tight = optimize_model(b.build(), ram=usual.after.minimum - 1, device=M4).report
    assert tight.fits and "more instructions" in tight.warnings[-1]
    limit = 1.3 * usual.costs_before.instructions
    assert usual.costs_after.instructions <= limit < tight.costs_after.instructions


@pytest.mark.parametrize(
    "options", [{"split": True}, {"overlap": True}, {"inplace": True, "keep_inputs": True}]
)
def test_stripping_afterwards_keeps_what_the_plan_gained_and_promised(options):
    first = optimize_model(INT8, device="cortex-m4", time_limit=0, **options)
    second = optimize_model(first.data, device="cortex-m4", time_limit=0, strip=True)
    assert second.report.after.minimum <= first.report.after.minimum
    assert (second.report.level, second.report.kept) == (first.report.level, first.report.kept)
    assert len(second.data) < len(first.data)


@pytest.mark.parametrize("strip", [False, True])
def test_a_golden_of_the_original_checks_a_model_that_was_repaired_and_then_split(strip):
    b = Builder()
    picture = b.input((1, 16, 16, 1), "float32")
    halves = b.constant(b.rng.normal(size=(32, 3, 3, 1)), "float16")
    weights, bias = b.tensor((32, 3, 3, 1), "float32"), b.constant(np.ones(32), "float32")
    wide, pooled = b.tensor((1, 16, 16, 32), "float32"), b.output((1, 1, 1, 32), "float32")
    b.op("DEQUANTIZE", [halves], [weights])
    b.op("CONV_2D", [picture, weights, bias], [wide], stride_h=1, stride_w=1)
    window = {"filter_height": 16, "filter_width": 16, "stride_h": 16, "stride_w": 16}
    b.op("MAX_POOL_2D", [wide], [pooled], **window)
    golden = record_golden(original := b.build(), [], random=1, layers=True)
    small = optimize_model(fix_model(original).data, split=True, strip=strip, time_limit=0)
    assert "CONCATENATION" in small.report.new_operators
    assert check_golden(small.data, golden).passed


def test_a_golden_of_the_original_checks_a_model_that_was_split_and_then_repaired():
    golden = record_golden(INT8, [], random=1, layers=True)
    small = optimize_model(INT8, split=True, device=M4, time_limit=0)
    repaired = fix_model(small.data, "esp32-s3@1.3.3+1.1.2").data
    assert "CONCATENATION" in small.report.new_operators and repaired != small.data
    report = check_golden(repaired, golden)
    assert report.passed and report.layers_compared >= 3


def test_tiles_are_cut_with_strided_slice_where_slice_is_not_registered():
    b = Builder()
    wide = convolution(b, data(b, (1, 32, 32, 2)), (3, 3), 32, output=False)
    convolution(b, wide, (3, 3), 2)
    model = load_model(b.build())
    names = {op.name for op in model.main.operators} | {"STRIDED_SLICE", "CONCATENATION", "PAD"}
    result = optimize_model(model, split=True, operators=sorted(names))
    used = {op.name for op in load_model(result.data).main.operators}
    assert {"STRIDED_SLICE", "CONCATENATION"} <= used <= names
    assert_equal_on_the_wheel(model.data, result.data, random_runs(Interpreter(model), 2))


def test_a_search_that_gains_nothing_ends_early(monkeypatch):
    """Residual blocks on a small image look promising, but no tile pays for its overhead."""
    b = Builder()
    latest = data(b, (1, 24, 24, 8))
    for _ in range(10):
        branch = convolution(b, latest, (3, 3), 8, output=False)
        b.op("ADD", [latest, branch], [latest := like(b, latest, latest.shape, False)])
    b.graph.outputs.append(latest.index)
    tilings, write = [], TileWriter.write
    monkeypatch.setattr(TileWriter, "write", lambda self: tilings.append(1) or write(self))
    assert split(b.build()).report.costs_after.operators == 20
    assert 0 < len(tilings) < 800
