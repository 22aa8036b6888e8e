import numpy as np
import pytest

from microtwin import check_model, static_alloc
from microtwin.interpreter import Interpreter
from microtwin.schema import MicrotwinError, load_model
from microtwin.static_alloc import TensorKey, find_conflicts
from microtwin.static_alloc.offline import read_offline_plan
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.cli import microtwin
from support.compare import assert_all_equal, random_runs
from support.digits import INT8
from support.networks import branchy
from support.peers import needs_tflm, run_tflm

CMSIS = "--device", "cortex-m4-cmsis-nn"


@needs_tflm
def test_reordering_a_branchy_graph():
    model = branchy()
    fixed, free = (optimize_model(model, reorder=reorder) for reorder in (False, True))
    assert (fixed.report.after.head, free.report.after.head) == (8256, 2160)
    assert free.report.reordered and free.report.optimal
    runs = random_runs(Interpreter(model), 1)
    answer = run_tflm(free.data, runs)
    assert answer.head == 2160
    assert np.array_equal(answer.outputs, run_tflm(model, runs).outputs)


def test_reordering_keeps_a_variables_reads_and_writes_in_order():
    """Reading after the write would need far less memory."""
    b = Builder()
    data, handle = b.input((256,)), b.tensor((), "resource")
    old, wide, narrow = b.tensor((256,)), b.tensor((4, 256)), b.tensor((256,))
    b.op("VAR_HANDLE", [], [handle], shared_name="v")
    b.op("READ_VARIABLE", [handle], [old])
    b.op("PACK", [data] * 4, [wide], values_count=4)
    b.op("SUM", [wide, b.constant([0], "int32")], [narrow], keep_dims=False)
    b.op("ASSIGN_VARIABLE", [handle, narrow], [])
    b.op("SUB", [old, narrow], [b.output((256,))], fused_activation_function=0)
    before, after = Interpreter(b.build()), Interpreter(optimize_model(b.build()).data)
    for inputs in random_runs(before, 3):
        assert_all_equal(after.run(*inputs), before.run(*inputs))


def test_the_report_the_file_and_memory_agree(tmp_path):
    output = tmp_path / "small.tflite"
    report = microtwin(
        "optimize", INT8, "--overlap", "--device", "cortex-m4", "-o", output, "--json"
    ).json
    assert report["before"] == microtwin("memory", INT8, "--json").json["arena"]
    assert report["after"] == microtwin("memory", output, "--json").json["arena"]
    assert report["lower_bound"] == report["after"]["head"] < report["before"]["head"]


def test_overlap_is_kept_from_other_libraries(tmp_path):
    output = tmp_path / "small.tflite"
    refused = microtwin("optimize", INT8, "--overlap", "--device", "esp32", "-o", output)
    assert (refused.status, output.exists()) == (2, False)
    microtwin("optimize", INT8, "--overlap", "--device", "cortex-m4", "-o", output)
    assert microtwin("check", output).status == 0
    blocked = microtwin("check", output, *CMSIS)
    assert (blocked.status, "--overlap" in blocked.out) == (1, True)
    assert microtwin("export", output, *CMSIS, "-o", tmp_path / "firmware").status == 1
    assert not (tmp_path / "firmware").exists()


def test_optimising_again_replaces_the_plan():
    overlapped = optimize_model(INT8, overlap=True, device="cortex-m4").data
    assert optimize_model(overlapped, overlap=True, device="cortex-m4").data == overlapped
    assert optimize_model(overlapped).data == optimize_model(INT8, device="cortex-m4").data


@pytest.mark.parametrize("flags", [["--keep-inputs"], ["--keep", "0"]])
def test_a_kept_tensor_shares_no_byte(tmp_path, flags):
    output = tmp_path / "kept.tflite"
    report = microtwin(
        "optimize", INT8, "--overlap", "--device", "cortex-m4", *flags, "-o", output, "--json"
    ).json
    assert (report["kept"], report["keep_cost"]) == ([0], 64)
    assert microtwin("memory", output, "--json").json["overwritten_inputs"] == []


def test_level_1_overlaps_nothing():
    model = optimize_model(INT8).data
    assert TensorKey(0, 0) in read_offline_plan(load_model(model))
    assert not list(find_conflicts(Interpreter(model).plan))


def test_a_faulty_planner_writes_nothing(monkeypatch):
    encode = static_alloc.encode_offline_plan
    monkeypatch.setattr(
        static_alloc, "encode_offline_plan", lambda m, at: encode(m, dict.fromkeys(at, 0))
    )
    with pytest.raises(MicrotwinError, match="unsafe"):
        optimize_model(INT8)


def test_the_input_is_never_overwritten(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(INT8.read_bytes())
    assert microtwin("optimize", path, "-o", path).status == 2
    assert path.read_bytes() == INT8.read_bytes()


def test_stripping_that_saves_only_flash_is_called_a_gain(tmp_path):
    result = microtwin("optimize", INT8, "--strip", "-o", tmp_path / "small.tflite")
    saved = INT8.stat().st_size - (tmp_path / "small.tflite").stat().st_size
    assert result.out.startswith(f"The file shrinks by {saved:,} bytes; the arena")


def test_overlap_needs_a_device(tmp_path):
    result = microtwin("optimize", INT8, "--overlap", "-o", tmp_path / "o.tflite")
    assert (result.status, "Pass --device" in result.err) == (2, True)


@pytest.mark.parametrize("device", ["esp32", "nrf52840", "cortex-m4"])
def test_the_libraries_that_a_plan_is_safe_for(device):
    result = optimize_model(INT8, inplace=True, device=device, time_limit=0)
    assert result.report.safe_for == "the reference kernels, CMSIS-NN and ESP-NN up to 1.2.3"
    for other in "cortex-m4", "rp2040", "stm32n657", "esp32-s3":
        assert check_model(result.data, other).passed


def test_an_overlap_is_safe_for_one_variant_of_its_library():
    report = optimize_model(INT8, overlap=True, device="nrf52840", time_limit=0).report
    assert report.safe_for == "the cmsis-nn kernels only (dsp)"


def test_a_plan_that_keeps_tensors_is_promised_for_its_own_build_only():
    result = optimize_model(INT8, keep_inputs=True, time_limit=0)
    assert result.report.safe_for.startswith("the build 90b983c2, reference only")
