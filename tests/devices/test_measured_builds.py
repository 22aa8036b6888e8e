"""Arenas and defects against what was measured under ESP-NN, on Helium and on the Cortex-M0+."""

from functools import cache

import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import device_scratch, fill_arena, measure_arena
from microtwin.devices.findings import device_findings
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from support.arena_cases import CASES
from support.shared import SHARED, needs_shared, shared_json

pytestmark = needs_shared

ESP, ARM = (shared_json(f"{folder}/arenas.json") for folder in ("esp32", "cortex_m"))
MEASURED = {}
for table in (ESP, ARM):
    for path, builds in table.get("models", {}).items():
        MEASURED.setdefault(path, {}).update({k.replace(" ", "@"): v for k, v in builds.items()})
FIGURES = ("head", "tail", "used", "minimum")
UNSIZED = "esp32/operators/softmax_10.tflite"
DECODERS = {f"arena_cases/decode-{case}" for case in ("huffman-1", "lookup-3", "pruning-1")}


@cache
def graph_of(path):
    folder, _, name = path.partition("/")
    return Graph(load_model(CASES[name]() if folder == "arena_cases" else SHARED / path))


def test_all_measured_pairs_are_compared():
    assert sum(map(len, MEASURED.values())) == 6853 + 608


@pytest.mark.parametrize("path", sorted(MEASURED.keys() - {UNSIZED}))
def test_arena(path):
    for device, measured in MEASURED[path].items():
        arena, expected = measure_arena(graph_of(path), device), {k: measured[k] for k in FIGURES}
        expected["minimum"] += 16 * (path in DECODERS)  # We ask for one step more than they need.
        assert {k: getattr(arena, k) for k in FIGURES} == expected, device
        requests = device_scratch(graph_of(path), device).items()
        assert [[*node, size] for node, sizes in requests for size in sizes] == measured["scratch"]
        assert not [reason for reason in arena.estimates if "measured" in reason]


def test_an_undefined_request_is_an_estimate():
    for device, measured in MEASURED[UNSIZED].items():
        arena = measure_arena(graph_of(UNSIZED), device)
        assert arena.minimum >= measured["minimum"]
        assert bool(arena.estimates) == (device != "esp32-ansi")


def runs():
    """(path, device, whether it went wrong), wherever integer outputs were compared."""
    for path, builds in MEASURED.items():
        tensors = graph_of(path).model.main.tensors
        for device, measured in builds.items():
            on_arm = device.startswith("cortex")
            counts = measured.get(f"outputs_differing_from_{'reference' if on_arm else 'wheel'}")
            if "invoke" in measured:
                yield path, device, True
            elif counts and not (on_arm and any(tensor.type == "float32" for tensor in tensors)):
                yield path, device, any(counts)


def test_whatever_went_wrong_has_a_finding_and_nothing_that_went_right_is_blocked():
    wrong = 0
    for path, device, went_wrong in runs():
        findings = [f for f in device_findings(graph_of(path), device) if not f.reproduced]
        assert findings if went_wrong else not any(f.blocks for f in findings), (path, device)
        wrong += went_wrong
    assert wrong == 229


def test_whatever_was_refused_is_blocked():
    assert len(ESP["refused"]) == 12
    for path, versions in ESP["refused"].items():
        for version in versions:
            findings = device_findings(graph_of(path), f"esp32@{version}+1.1.2")
            assert "tflm-refuses" in {finding.verdict for finding in findings}, (path, version)


@pytest.mark.parametrize(
    ("name", "defect", "elsewhere"),
    [
        ("helium_conv1d_k3_s2_valid", "conv-strided-row", False),
        ("helium_conv1d_k3_s4_valid", "conv-strided-row", False),
        ("helium_conv1d_k5_s2_same", "conv-strided-row", False),
        ("helium_depthwise1d_one_channel", "depthwise-one-channel-row", False),
        ("transpose_conv_int16_no_bias", "transposed-no-bias", True),
    ],
)
def test_defects_of_cmsis_nn(name, defect, elsewhere):
    graph = graph_of(f"cortex_m/defects/{name}.tflite")
    assert [f.defect for f in device_findings(graph, "cortex-m55-cmsis-nn")] == [defect]
    for device in ("cortex-m4-cmsis-nn", "cortex-m0-cmsis-nn"):
        verdicts = [finding.verdict for finding in device_findings(graph, device)]
        assert verdicts == ["tflm-refuses"] * elsewhere
    assert not device_findings(graph, "cortex-m4")


@pytest.mark.parametrize(
    ("name", "device", "blockers", "warnings"),
    [
        ("vww_96_int8", "esp32-s3@1.3.3+1.1.2", set(), {"conv-uneven"}),
        ("vww_96_int8", "esp32-s3", set(), set()),
        ("micro_speech_quantized", "esp32-s3@1.3.3+1.1.2", set(), {"depthwise-multiplier"}),
        ("person_detect", "esp32-s3@1.3.3+1.1.2", set(), set()),
        ("transformer_csi", "esp32@1.3.3+1.1.2", {"dense-per-channel"}, {"softmax-axis"}),
        ("transformer_csi", "esp32-ansi", set(), set()),
        ("speech_enhance_16x8", "esp32@1.3.3+1.1.2", {"missing-int16"}, set()),
        ("yolo_fastest_face", "esp32-s3", set(), {"depthwise-large-unpadded"}),
        ("mobilenet_v2_quantized_1x3x224x224", "esp32-s3", set(), {"stack"}),
    ],
)
def test_real_models(name, device, blockers, warnings):
    findings = device_findings(graph_of(f"models/{name}.tflite"), device)
    assert {finding.defect for finding in findings if finding.blocks} == blockers
    assert {finding.defect for finding in findings if not finding.blocks} == warnings
    assert all(finding.location.operator is not None for finding in findings)


def reported_from_chips(*figures):
    rows = shared_json("esp32/boards.json").get("arenas", [])
    return [row for row in rows if "shared" in row and set(row["reported"]) == set(figures)]


def test_every_row_from_real_chips_is_replayed():
    kinds = [("used",), ("head", "tail"), ("requested", "available"), ("scratch",)]
    assert [len(reported_from_chips(*kind)) for kind in kinds] == [5, 2, 2, 1]
    assert sum("shared" in row for row in shared_json("esp32/boards.json")["arenas"]) == 10


def test_aligned_arenas_on_real_chips():
    for row in reported_from_chips("used"):
        device = "esp32-ansi" if "ANSI" in row["setup"] else row["chip"]
        assert measure_arena(graph_of(row["shared"]), device).used == row["reported"]["used"]
    for row in reported_from_chips("scratch"):
        requests = device_scratch(graph_of(row["shared"]), row["chip"])
        assert requests == {(0, 0): [row["reported"]["scratch"]]}


def test_a_recording_interpreter_on_the_heap_of_a_real_chip(tmp_path):
    profile = tmp_path / "recording.toml"
    profile.write_text('extends = "esp32"\nsizes.allocator = 220')
    for row in reported_from_chips("head", "tail"):
        fill = fill_arena(graph_of(row["shared"]), profile, 153_600, start=12)
        assert {"head": fill.skipped + fill.head, "tail": fill.tail} == row["reported"]


def test_wake_words_that_no_longer_fitted_on_real_chips(tmp_path):
    profile = tmp_path / "esphome.toml"
    profile.write_text('extends = "esp32-s3@1.3.3~1+1.2.1"\nvariables_apart = true')
    rows = reported_from_chips("requested", "available")
    for row, (size, start) in zip(rows, [(26_080, 0), (16_772, 4)], strict=True):
        fill = fill_arena(graph_of(row["shared"]), load_device(profile), size, start)
        assert {"requested": fill.head, "available": fill.available} == row["reported"]
    (blocker,) = check_model(SHARED / rows[0]["shared"], profile, ram=26_080).blockers
    assert "Requested: 19440, available 11876" in blocker.message
