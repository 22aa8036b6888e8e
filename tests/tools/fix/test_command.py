import numpy as np
import pytest

from microtwin.devices import load_device
from microtwin.interpreter.core.graph import Graph
from microtwin.passes.repair import catalog
from microtwin.passes.repair.rounds import fix_flags
from microtwin.schema import MicrotwinError, load_model
from microtwin.tools.check import check_model
from microtwin.tools.fix import fix_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.cli import microtwin
from support.digits import INT8
from support.networks import HOSTILE_NAMES
from support.repair_cases import CASES, NEW_S3, OLD_S3


def built(*names):
    b = Builder()
    for name in names:
        CASES[name].build(b)
    return b


def with_exact_gelu(b):
    b.op("GELU", [b.input((1, 9))], [b.output((1, 9), name=HOSTILE_NAMES[-1])], approximate=False)
    return b


@pytest.fixture
def fix(tmp_path):
    def run(model, *flags):
        (tmp_path / "old.tflite").write_bytes(model)
        return microtwin("fix", tmp_path / "old.tflite", "-o", tmp_path / "new.tflite", *flags)

    return run


def test_the_report_gives_each_repair_its_cost_and_the_new_operators(fix, tmp_path):
    model = built("unary-gelu", "tile-int8").build()
    result = fix(model, "--json")
    report, new = result.json, (tmp_path / "new.tflite").read_bytes()
    assert (result.status, report["remaining"]) == (0, [])
    places = {
        r["name"]: [(o["operator"], o["opcode"]) for o in r["operators"]] for r in report["repairs"]
    }
    assert places == {"table": [(0, "GELU")], "tile": [(1, "TILE")]}
    assert report["new_operators"] == ["ADD", "CAST", "CONCATENATION", "GATHER"]
    assert report["unused_operators"] == ["GELU", "TILE"]
    checked = microtwin("check", tmp_path / "new.tflite", "--json").json
    assert (report["arena_after"], report["flash_after"]) == (checked["arena"]["minimum"], len(new))
    assert report["instructions_before"] is None and report["instructions_after"] > 0
    growth = sum(repair["arena_bytes"] for repair in report["repairs"])
    assert report["arena_before"] + growth == report["arena_after"]
    assert "Add AddAdd(), AddCast(), AddConcatenation(), AddGather() to" in fix(model).out
    assert (tmp_path / "new.tflite").read_bytes() == new


def test_a_sound_model_needs_nothing(fix, tmp_path):
    result = fix(INT8.read_bytes())
    assert (result.status, "needs nothing" in result.out) == (0, True)
    assert (tmp_path / "new.tflite").read_bytes() == INT8.read_bytes()


def test_a_remaining_blocker_is_named_in_the_original_and_nothing_is_written(fix, tmp_path):
    model = with_exact_gelu(built("concatenation-many")).build()
    result = fix(model)
    assert result.status == 1 and not (tmp_path / "new.tflite").exists()
    assert "operator 1 (GELU)" in result.out and "--inexact repairs" in result.out
    assert fix(model, "--json").json["output"] is None


def test_the_error_is_measured_on_given_inputs(fix, tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros((3, 9), np.float32))
    model = with_exact_gelu(Builder()).build()
    given = fix(model, "--inexact", tmp_path / "zeros.npy", "--json").json
    assert (given["runs"], given["errors"][0]["largest"]) == (3, 0)
    assert 0 < fix(model, "--inexact", "--json").json["errors"][0]["largest"] < 1e-3
    assert "\x1b" not in fix(model, "--inexact").out
    assert fix(model, tmp_path / "zeros.npy").status == 2


@pytest.mark.parametrize(("value", "is_clipped"), [(0.5, False), (1.2, True)])
def test_inputs_that_the_first_quantize_clips_get_a_warning(fix, tmp_path, value, is_clipped):
    b = Builder()
    b.op("QUANTIZE", [b.input((1, 9))], [b.output((1, 9), "int8", 1 / 255, -128)])
    np.save(given := tmp_path / "x.npy", np.float32([[value, *[0.5] * 8]]))
    (path := tmp_path / "timed.tflite").write_bytes(model := b.build())
    for result in fix(model, "--inexact", given), microtwin("latency", path, given):
        assert result.status == 0
        assert ("1 of 9 values were clipped" in result.err) == is_clipped


def test_a_budget_is_a_blocker(fix):
    result = fix(built("tile-int8").build(), "--ram", "100")
    assert result.status == 1 and "a larger --ram" in result.out


def test_a_repair_can_be_skipped(fix):
    model = built("product-remainder").build()
    report = fix(model, "--device", NEW_S3, "--skip", "whole-vectors", "--json").json
    assert (report["repairs"], report["warnings"][0]["defect"]) == ([], "mul-remainder")
    assert "whole-vectors" in fix(model, "--skip", "vectors").err


def test_no_input_is_overwritten(tmp_path):
    (path := tmp_path / "old.tflite").write_bytes(model := built("tile-int8").build())
    assert microtwin("fix", path, "-o", path).status == 2
    assert microtwin("fix", path, "-o", tmp_path / "model.h").status == 2
    assert path.read_bytes() == model


def test_a_plan_that_no_longer_holds_is_dropped():
    b = built("layer-uneven")
    planned = optimize_model(b.build(), time_limit=0).data
    fixed = fix_model(planned, OLD_S3)
    assert not load_model(fixed.data).metadata and "optimize again" in fixed.report.notes[0]
    b = built("stale_batch")
    b.metadata("OfflineMemoryAllocation", np.int32([1, 1, 6, 0, 0, -1, -1, -1, 0]).tobytes())
    b.graph.tensors[1].shape = [4, 6]
    assert [repair.name for repair in fix_model(b.build()).report.repairs] == ["plan"]


def test_a_repair_in_a_called_subgraph():
    b = Builder()
    branches = b.subgraph(), b.subgraph()
    for branch, copies in zip(branches, ([2, 1], [2, 1]), strict=True):
        operands = [branch.input((1, 3)), branch.constant(copies, "int32")]
        branch.op("TILE", operands, [branch.output((2, 3))])
    operands = [b.input((1,), "bool"), b.input((1, 3))]
    b.op("IF", operands, [b.output((2, 3))], then_subgraph_index=1, else_subgraph_index=2)
    (repair,) = fix_model(b.build()).report.repairs
    assert [where.subgraph for where in repair.operators] == [1, 2]


def test_a_wrong_repair_is_never_returned(monkeypatch):
    def twice_the_first_row(b):
        return b.concatenated([b.sliced(b.node.input(0), 0, 0, 1)] * 4, 0)

    wrong = catalog.Repair("tile", "", twice_the_first_row, operators="TILE")
    monkeypatch.setattr(catalog, "REPAIRS", (wrong,))
    b = Builder()
    b.op("TILE", [b.input((2, 3)), b.constant([2, 1], "int32")], [b.output((4, 3))])
    with pytest.raises(MicrotwinError, match="changes this tensor"):
        fix_model(b.build())


def test_advice_names_fix_only_where_it_writes_a_model():
    def flags(b):
        found = fix_flags(Graph(load_model(b.build())), load_device(None), lambda g: g.findings)
        return {finding.location.opcode: flag for finding, flag in found.items()}

    assert flags(built("tile-int8")) == {"TILE": ""}
    assert flags(with_exact_gelu(built("tile-int8"))) == {"TILE": "--inexact", "GELU": "--inexact"}
    b = built("tile-int8")
    b.custom("FlexErf", [b.input((1,))], [b.output((1,))])
    assert flags(b) == {}


@pytest.mark.filterwarnings("error")
def test_weights_beyond_float32_give_a_finding_and_no_numpy_warning():
    b = Builder()
    weights = b.constant(np.full((2, 4), 100), "int8", 3e38)
    data, output = b.input((1, 4), "int8", 1, 0), b.output((1, 2), "int8", 1, 0)
    b.op("FULLY_CONNECTED", [data, weights, None], [output])
    assert not check_model(b.build(), "cortex-m4-cmsis-nn").passed


@pytest.mark.parametrize("axis", [1, 0, -7])
def test_weights_become_real_only_if_their_scales_fit_their_axis(axis):
    b = Builder()
    weights = b.constant(np.ones((4, 2)), "int8", [0.1, 0.2], axis=axis)
    b.op("BATCH_MATMUL", [b.input((1, 4), "int8", 1, 0), weights], [b.output((1, 2), "int8", 1, 0)])
    assert fix_model(b.build(), inexact=True).report.passed == (axis == 1)
