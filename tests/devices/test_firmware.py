"""A firmware's own operators, ESPHome's demands, and what TFLM takes beside the arena."""

import json
import shutil

import pytest

from microtwin import check_model, fix_model, measure_memory, optimize_model
from microtwin.devices import as_graph, int8_registrations, load_device
from microtwin.devices.footprint import linked_builds, linked_size
from microtwin.schema import InputError
from support.builder import Builder
from support.cli import microtwin
from support.digits import FLOAT, INT8
from support.shared import SHARED, model_path, needs_shared, shared_json

ESPHOME = "esp32-s3@esphome"
DIGITS = sorted({node.name for node in as_graph(INT8).all_nodes})


def defects(report):
    return [finding.defect for finding in report.blockers]


def wake_word(input_shape=(1, 3, 40), output_type="uint8", last="QUANTIZE"):
    b = Builder()
    data, flat = b.input(input_shape, "int8", 0.1, 0), b.tensor((1, 1), "int8", 0.1, 0)
    b.op("FULLY_CONNECTED", [data, b.random_constant((1, 120), "int8", 0.01)], [flat])
    scale = () if output_type == "float32" else (0.1, 128)
    b.op(last, [flat], [b.output((1, 1), output_type, *scale)])
    return b.build()


def test_esphome_loads_only_wake_words_of_its_operators():
    assert check_model(wake_word(), ESPHOME).passed
    assert defects(check_model(wake_word((1, 120)), ESPHOME)) == ["esphome-input"]
    dequantized = wake_word(output_type="float32", last="DEQUANTIZE")
    report = check_model(dequantized, ESPHOME)
    assert defects(report) == ["not-registered", "esphome-output"]
    assert report.blockers[0].message == "ESPHome does not register DEQUANTIZE"
    assert check_model(dequantized, "esp32-s3@1.3.3+1.1.2").passed


@needs_shared
def test_of_the_real_models_esphome_loads_its_own():
    report = check_model(SHARED / "open_faults/esphome_resolver.tflite", ESPHOME)
    assert "DEQUANTIZE" in report.blockers[0].message
    for name in ("okay_nabu_v1", "okay_nabu_v2", "vad_v2"):
        assert check_model(model_path(name), ESPHOME).passed
    assert not check_model(model_path("micro_speech_quantized"), ESPHOME).passed


@needs_shared
def test_a_manifest_names_the_model_and_the_budget(tmp_path):
    shutil.copy(model_path("okay_nabu_v2"), tmp_path / "nabu.tflite")
    micro = {"probability_cutoff": 0.9, "sliding_window_size": 5, "feature_step_size": 10}
    top = {"wake_word": "Okay Nabu", "model": "nabu.tflite", "version": 2}
    manifest = tmp_path / "nabu.json"
    for arena, status in ((26_080, 0), (25_808, 0), (25_807, 1)):
        manifest.write_text(json.dumps(top | {"micro": micro | {"tensor_arena_size": arena}}))
        result = microtwin("check", manifest, "--device", ESPHOME, "--json")
        assert (result.status, result.json["ram_budget"]) == (status, arena)
    assert check_model(manifest, ESPHOME, ram="32K").passed
    refused = microtwin("check", manifest)
    assert refused.status == 2 and "--device" in refused.err


RESOLVER = """
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
static tflite::MicroMutableOpResolver<9> resolver;  // Not resolver.AddSoftmax();
void setup() {
  TF_LITE_ENSURE_STATUS(resolver.AddConv2D(tflite::Register_CONV_2D_INT8()));
  resolver.AddDepthwiseConv2D(); resolver.AddMaxPool2D(); resolver.AddAveragePool2D();
  pointer->AddReshape ();
  resolver.AddMean(); resolver.AddFullyConnected();
  /* resolver.AddSoftmax(); */
#if 0
  resolver.AddSoftmax();
#endif
}
"""


@pytest.mark.parametrize(
    "text",
    [
        RESOLVER,
        "# ours (all of them)\n" + "\n".join(n for n in DIGITS if n != "SOFTMAX"),
        json.dumps([n.lower() for n in DIGITS if n != "SOFTMAX"]),
    ],
    ids=["c++", "list", "json"],
)
def test_a_file_lists_the_firmwares_operators(tmp_path, text):
    (path := tmp_path / "ops.txt").write_text(text, "utf-16")
    result = microtwin("check", INT8, "--operators", path, "--json")
    (blocker,) = result.json["blockers"]
    assert (result.status, blocker["message"]) == (1, "ops.txt does not register SOFTMAX")
    assert "Add AddSoftmax() to your resolver" in blocker["fix"]
    assert result.json["estimates"] == []


def test_an_int8_registration_takes_no_floats_under_cmsis_nn(tmp_path):
    (path := tmp_path / "main.cc").write_text(RESOLVER + "resolver.AddSoftmax();")
    assert check_model(INT8, "nrf52840", operators=path).passed
    assert check_model(FLOAT, "nrf52840@reference", operators=path).passed
    assert (
        "only the int8 kernel" in check_model(FLOAT, "nrf52840", operators=path).blockers[0].message
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tflite::AllOpsResolver resolver;", "names no"),
        (RESOLVER.replace("<9>", "<4>"), "room for 4"),
    ],
)
def test_a_resolver_that_cannot_be_used(tmp_path, text, words):
    (path := tmp_path / "main.cc").write_text(text)
    with pytest.raises(InputError, match=words):
        check_model(INT8, operators=path)


def test_a_repair_stays_within_the_list_or_names_what_it_lacks(tmp_path):
    device = "esp32@1.3.3+1.1.2"  # Its per-channel dense layer becomes a convolution.
    b = Builder()
    data, weights = b.input((1, 8), "int8", 0.1, 0), b.random_constant((4, 8), "int8", [0.01] * 4)
    b.op("FULLY_CONNECTED", [data, weights], [b.output((1, 4), "int8", 0.1, 0)])
    report = fix_model(b.build(), device).report
    assert report.new_operators == ("CONV_2D", "RESHAPE") and report.code_after > report.code_before
    assert fix_model(b.build(), device, operators=["FULLY_CONNECTED", *report.new_operators]).data
    (model := tmp_path / "m.tflite").write_bytes(b.build())
    (listed := tmp_path / "ops.txt").write_text("FULLY_CONNECTED RESHAPE")
    result = microtwin(
        "fix", model, "-o", tmp_path / "o.tflite", "--device", device, "--operators", listed
    )
    assert result.status == 1 and "its repair needs CONV_2D, but ops.txt does not" in result.out


@needs_shared
@pytest.mark.parametrize("more", [[], ["STRIDED_SLICE", "CONCATENATION", "PAD"]])
def test_a_split_stays_within_the_list_or_names_what_it_lacks(more):
    graph = as_graph(model_path("pretrainedResnet_quant"))
    listed = [*(node.name for node in graph.all_nodes), *more]
    report = optimize_model(
        graph.stored_model, split=True, device="nrf52840", operators=listed, time_limit=0
    ).report
    assert set(report.new_operators) <= set(more) and bool(report.new_operators) == bool(more)
    assert (report.costs_after.code, report.on_device.outcome) == (report.costs_before.code, "same")
    assert more or "does not register CONCATENATION" in " ".join(report.warnings)


@needs_shared
@pytest.mark.parametrize("build", list(linked_builds()))
def test_code_and_static_ram_equal_the_linked_firmwares(build):
    measured = shared_json("cortex_m/firmware.json")
    for name, sizes in measured["builds"][build]["models"].items():
        model = measured["models"][name]
        for key, typed in (("flash", ()), ("flash_int8", model["int8_registrations"])):
            if sizes.get(key):
                registered = [f"{op}:int8" if op in typed else op for op in model["operators"]]
                code, ram = linked_size(build, registered)
                assert abs(code / sizes[key] - 1) <= 0.01, name
                assert typed or ram == sizes["ram"], name


@needs_shared
@pytest.mark.parametrize("device", ["cortex-m4", "cortex-m4-cmsis-nn"])
def test_a_real_models_footprint(device):
    measured = shared_json("cortex_m/firmware.json")
    for name, sizes in measured["builds"][device]["models"].items():
        graph = as_graph(model_path(name))
        typed = set(int8_registrations(graph.all_nodes, load_device(device).build))
        listed = measured["models"][name]["int8_registrations"]
        assert typed == (set(listed) if "cmsis" in device else set()), name
        found = measure_memory(graph, device).firmware
        assert abs(found.code / (sizes.get("flash_int8") or sizes["flash"]) - 1) <= 0.01, name
        assert found.static_ram == sizes["ram"] and not found.estimated, name
        if sizes.get("stack_invoke"):
            invoke = sizes.get("stack_invoke_int8") or sizes["stack_invoke"]
            assert 0 <= found.stack - max(invoke, sizes["stack_allocate"]) <= 700, name


@pytest.mark.parametrize("device", ["esp32", "stm32h743", "nrf52840@chirale"])
def test_a_build_that_was_not_linked_gets_an_estimate(device):
    found = measure_memory(INT8, device).firmware
    assert found.estimated and "linked with" not in found.basis


def test_the_flash_budget_counts_the_code():
    report = check_model(INT8, "nrf52840")
    total = report.flash_bytes + report.firmware.code
    assert check_model(INT8, "nrf52840", flash=total).passed
    (blocker,) = check_model(INT8, "nrf52840", flash=total - 1).blockers
    assert "TF_LITE_STRIP_ERROR_STRINGS saves" in blocker.fix and "-Os saves" in blocker.fix
