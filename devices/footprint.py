"""What TFLM takes beside the model and its arena: code, static RAM and stack.

footprint.json has ten Cortex-M builds, in which each registration was linked alone. What the
linker kept is grouped into `blocks` of [flash, RAM], and `needs` lists each registration's blocks.
docs/validation.md gives the method.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from microtwin.devices.build import MEASURED_AS, Basis, Build, Device
from microtwin.devices.reference.history import MEASURED_TFLM
from microtwin.interpreter import Graph, Node
from microtwin.schema import Op

SAVINGS = {"TF_LITE_STRIP_ERROR_STRINGS": ", no error strings", "-Os": ", -Os"}
"""The ways to build smaller code, with the ending of that build's name in the table."""

_RESOLVER_RAM = 36
"""The bytes that the resolver keeps for each operator."""
_INT8_STACK = 900
"""The most that an int8-only kernel took."""
_M4 = "cortex-m4"
_FIRST = date(2022, 8, 13)
_INT8_SINCE: dict[int, tuple[date, str]] = {
    Op.ADD: (_FIRST, "add"),
    Op.AVERAGE_POOL_2D: (_FIRST, "pooling"),
    Op.CONV_2D: (_FIRST, "conv"),
    Op.DEPTHWISE_CONV_2D: (_FIRST, "depthwise_conv"),
    Op.FULLY_CONNECTED: (_FIRST, "fully_connected"),
    Op.MAX_POOL_2D: (_FIRST, "pooling"),
    Op.MUL: (_FIRST, "mul"),
    Op.SOFTMAX: (_FIRST, "softmax"),
    Op.SVDF: (_FIRST, "svdf"),
    Op.TRANSPOSE_CONV: (date(2024, 5, 29), "transpose_conv"),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: (date(2024, 5, 29), "unidirectional_sequence_lstm"),
    Op.BATCH_MATMUL: (date(2025, 2, 7), "batch_matmul"),
    Op.MAXIMUM: (date(2025, 2, 7), "maximum_minimum"),
    Op.MINIMUM: (date(2025, 2, 7), "maximum_minimum"),
    Op.PAD: (date(2025, 3, 20), "pad"),
    Op.TRANSPOSE: (date(2026, 2, 12), "transpose"),
}
"""CMSIS-NN's registrations that link only an operator's int8 kernel: each one's day and header."""


@dataclass(frozen=True, slots=True)
class Footprint:
    """The bytes that the runtime takes beside the model and its arena."""

    code: int
    """The flash for the interpreter and the registered kernels."""
    static_ram: int
    stack: int
    """The most that allocating or running takes below its caller."""
    basis: str
    """What the figures rest on."""
    estimated: bool
    """Whether the code may be off by more than 1%."""


@cache
def linked_builds() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return table


def linked_size(build: str, registrations: Collection[str]) -> tuple[int, int]:
    """Return the flash and the RAM for registrations such as "CONV_2D:int8" in a linked build."""
    table, needed = linked_builds()[build], set()
    for name in (*registrations, *["resource variables"] * (Op.VAR_HANDLE.name in registrations)):
        needed.update(table["needs"].get(name, ()))
    blocks = [table["interpreter"], *(table["blocks"][index] for index in needed)]
    flash, ram = map(sum, zip(*blocks, strict=True))
    # GCC inlines about a dozen Add calls, and later ones cost less.
    calls = min(first + each * len(registrations) for first, each in table["resolver"])
    return flash + calls, ram + _RESOLVER_RAM * len(registrations)


def measure_footprint(graph: Graph, device: Device) -> Footprint:
    """Size the firmware for the resolver that `export` writes, or for the firmware's own."""
    registrations, build = _registrations(graph, device), _linked_build(device)
    code, ram = linked_size(build, registrations)
    known = linked_builds()[build]["needs"]
    if not (device.tflm == MEASURED_TFLM.name and device.kernels in ("reference", "cmsis-nn")):
        why = f"{Basis.GUESS}, from a Cortex-M build of TFLM {MEASURED_TFLM.name}"
    elif device.core not in MEASURED_AS.values():
        why = f"an estimate, from the build for a {build.removesuffix('-cmsis-nn')}"
    elif unknown := [n for n in registrations if n not in known or n in device.build.own_kernels]:
        why = f"an estimate, without the kernel of {', '.join(unknown)}"
    else:
        why = ""
    stack = _stack(graph.all_nodes, registrations, _linked_build(device, _M4))
    basis = why or "linked with GCC 12 at -O2; the stack measured on an emulated Cortex-M4"
    return Footprint(code, ram, stack, basis, bool(why))


def code_savings(graph: Graph, device: Device) -> dict[str, int]:
    """Return the bytes of code that each of `SAVINGS` saves, as measured on a Cortex-M4."""
    registrations, build = _registrations(graph, device), _linked_build(device, _M4)
    code = linked_size(build, registrations)[0]
    return {way: code - linked_size(build + end, registrations)[0] for way, end in SAVINGS.items()}


def int8_registrations(nodes: Iterable[Node], build: Build) -> dict[str, str]:
    """Return the operators for which `Register_NAME_INT8()` runs all these nodes, with headers."""
    headers, mixed = {}, set()
    for node in nodes:
        since, header = _INT8_SINCE.get(node.operator.opcode, (date.max, ""))
        if since > build.tflm.day or build.library_of(node).name != "cmsis-nn":
            continue
        headers[node.name] = f"tensorflow/lite/micro/kernels/{header}.h"
        operands = (*map(node.input, node.data_positions), node.weights, *node.outputs)
        if any(tensor and tensor.type != "int8" for tensor in operands):
            mixed.add(node.name)
    return {name: header for name, header in headers.items() if name not in mixed}


def _registrations(graph: Graph, device: Device) -> list[str]:
    if firmware := device.build.firmware:
        typed = {name for name, only in firmware.operators.items() if only == "int8"}
        names: Iterable[str] = firmware.operators
    else:
        names = {node.name for node in graph.all_nodes}
        typed = set(int8_registrations(graph.all_nodes, device.build))
    needs = linked_builds()[_linked_build(device)]["needs"]
    return sorted(f"{n}:int8" if n in typed and f"{n}:int8" in needs else n for n in names)


def _linked_build(device: Device, core: str | None = None) -> str:
    """Return the name in the table of the device's kernels on this core, or else on its own."""
    core = core or MEASURED_AS.get(device.core or "", _M4)
    return core.removesuffix("plus") + "-cmsis-nn" * (device.kernels != "reference")


def _stack(nodes: Collection[Node], registrations: Collection[str], build: str) -> int:
    """Return the deepest kernel's stack. One that was not run counts as the deepest that was."""
    table = linked_builds()[build]
    has_lstm = Op.UNIDIRECTIONAL_SEQUENCE_LSTM in {node.operator.opcode for node in nodes}
    deepest = max(size for by_type in table["stack"].values() for size in by_type.values())
    sizes = [table["allocate"][has_lstm]]
    for node in nodes:
        by_type = table["stack"].get(node.name, {})
        kind = next((tensor.type for tensor in node.inputs), "none")
        size = by_type.get(kind) or max(by_type.values(), default=deepest)
        sizes.append(min(size, _INT8_STACK) if f"{node.name}:int8" in registrations else size)
    return int(max(sizes))
