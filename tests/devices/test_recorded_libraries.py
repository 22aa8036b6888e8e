"""Arenas and verdicts against runs of the boards' libraries on an emulator.

recorded_libraries.csv has a column for each device, measured as docs/validation.md says. A cell
is "refused" if AllocateTensors failed, and "=" if it equals the cell to its left. Any other has
`used`, `minimum` and how Invoke went: failed, wrong, right, not run, or the outputs' CRC-32.
"""

import csv
import zlib
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest

from microtwin.devices import as_graph, device_findings, load_device, measure_arena
from microtwin.interpreter import Interpreter
from support.arena_cases import CASES
from support.generated import all_cases
from support.rank_cases import RANK_CASES
from support.shared import SHARED, needs_shared

with Path(__file__).with_name("recorded_libraries.csv").open(newline="") as file:
    (_, *DEVICES), *ROWS = csv.reader(file)

OVERWRITE_THEMSELVES = {"BATCH_MATMUL", "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"}
"""Without TF_LITE_STATIC_MEMORY, these load alone in an arena that is too small to be safe: Prepare
lays its data over its own temporary tensors, and some then crash. We give the safe size, and
the recorded outcome is the one in that size."""


@cache
def generated():
    return {case.id: case for case in all_cases()}


def model_and_runs(name):
    group, _, case = name.partition("/")
    if group == "gen":
        return generated()[case].build()[:2]
    if group == "rank":
        builder = RANK_CASES[case]()
        return builder.build(), [builder.sample()]
    return CASES[case]() if group == "arena" else SHARED / f"{name}.tflite", []


def disagreements(name, cells):
    model, runs = model_and_runs(name)
    graph = as_graph(model)

    @cache
    def checksum(arithmetic):
        interpreter = Interpreter(model, arithmetic=arithmetic, target="fallback")
        outputs = (output.tobytes() for inputs in runs for output in interpreter.run(*inputs))
        return f"{zlib.crc32(b''.join(outputs)):08x}"

    cells = accumulate(cells, lambda left, cell: left if cell == "=" else cell)
    for device, cell in zip(map(load_device, DEVICES), cells, strict=True):
        findings = [f for f in device_findings(graph, device) if not f.reproduced]
        *figures, outcome = cell.split(maxsplit=2)
        if not findings and outcome in ("refused", "failed", "wrong"):
            yield name, device.name, f"{outcome}, with no finding"
        elif not findings and len(outcome) == 8 and outcome != checksum(device.build.arithmetic):
            yield name, device.name, "other outputs"
        if figures and not any(finding.blocks for finding in findings):
            arena, (used, minimum) = measure_arena(graph, device), map(int, figures)
            alone = {node.name for node in graph.all_nodes} <= OVERWRITE_THEMSELVES
            if alone and device.build.abi.sizes.view == 64:
                minimum = max(minimum, arena.minimum)
            if (arena.used, arena.minimum) != (used, minimum):
                yield name, device.name, f"{cell}, not {arena.used} {arena.minimum}"


@pytest.mark.parametrize(
    "group",
    [
        *("gen", "rank", "arena"),
        *(pytest.param(name, marks=needs_shared) for name in ("models", "keras", "open_faults")),
    ],
)
def test_arenas_are_equal_and_whatever_went_wrong_has_a_finding(group):
    rows = [row for row in ROWS if row[0].startswith(f"{group}/")]
    assert len(rows) > 20
    assert [found for name, *cells in rows for found in disagreements(name, cells)] == []


@needs_shared
@pytest.mark.parametrize("device", DEVICES)
def test_no_real_model_that_ran_rightly_is_blocked(device):
    column = DEVICES.index(device)
    for name, *cells in (row for row in ROWS if row[0].startswith(("models/", "keras/"))):
        cell = next(cell for cell in reversed(cells[: column + 1]) if cell != "=")
        if cell.endswith("right"):
            findings = device_findings(as_graph(SHARED / f"{name}.tflite"), device)
            assert not [f for f in findings if f.blocks and not f.reproduced], name
