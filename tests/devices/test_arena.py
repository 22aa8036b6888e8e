"""Our arena against real TFLM's on an emulated Cortex-M4."""

import json
from pathlib import Path

import pytest

from microtwin.devices import load_device
from microtwin.devices.arena import device_scratch, measure_arena
from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.registry import BACKENDS
from microtwin.schema import load_model
from support.arena_cases import CASES
from support.shared import SHARED, needs_shared, shared_json

MEASURED = shared_json("cortex_m4/arenas.json").get("models", {})
RECORDED = json.loads(Path(__file__).with_name("recorded_arenas.json").read_text())
"""{case: {device: [head, tail, minimum]}}, measured as docs/validation.md says."""


@needs_shared
def test_all_measured_pairs_are_compared():
    assert sum(map(len, MEASURED.values())) == 611


@needs_shared
@pytest.mark.parametrize("path", MEASURED)
def test_shared_model(path):
    graph = Graph(load_model(SHARED / path))
    for device, measured in MEASURED[path].items():
        arena = measure_arena(graph, device)
        figures = ("head", "tail", "used", "minimum")
        assert {k: getattr(arena, k) for k in figures} == {k: measured[k] for k in figures}, device
        requests = device_scratch(graph, device).items()
        assert [[*node, size] for node, sizes in requests for size in sizes] == measured["scratch"]
        assert sum(arena.tail_parts.values()) == arena.tail
        assert not [reason for reason in arena.estimates if "measured" in reason]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["cortex-m4", "cortex-m4-cmsis-nn"])
def test_generated_model(name, device):
    arena = measure_arena(CASES[name](), device)
    assert [arena.head, arena.tail, arena.minimum] == RECORDED[name][device]
    assert not arena.estimates


@needs_shared
def test_every_operator_of_tflm_has_a_rule_that_a_measured_model_exercises():
    models = [SHARED / path for path in MEASURED] + [build() for build in CASES.values()]
    exercised = {
        op.name for m in map(load_model, models) for s in m.subgraphs for op in s.operators
    }
    operators = {entry["name"] for entry in shared_json("notes/tflm_operators.json")} - {"ethos-u"}
    assert set(load_device().build.rules) == operators
    assert operators - exercised == set()


def test_no_kernel_runs(monkeypatch):
    model = CASES["fully_connected-int8-41"]()
    for target in ("fallback", "native"):
        monkeypatch.setitem(BACKENDS, target, lambda node: pytest.fail("a kernel was bound"))
    assert measure_arena(model).minimum_set_by == "preparing"
