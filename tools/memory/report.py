"""The records of a memory report. All sizes are in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from microtwin.devices import ArenaSize, Footprint
from microtwin.tools.common.records import Report

BufferKind = Literal["input", "output", "activation", "scratch", "variable"]


@dataclass(frozen=True, slots=True)
class Flash:
    """The model's file. The report's `firmware` has TFLM's code."""

    total: int
    weights: int
    structure: int
    """The rest of the file: the graph, names, quantisation and metadata."""


@dataclass(frozen=True, slots=True)
class PlacedBuffer:
    """A tensor or a scratch request, where and when it lies in the head."""

    kind: BufferKind
    subgraph: int
    tensor: int | None
    """The tensor's index, or None for scratch."""
    name: str
    type: str
    size: int
    offset: int
    first_step: int
    last_step: int
    """Both steps are -1 for a tensor that nothing uses, which TFLM plans all the same."""


@dataclass(frozen=True, slots=True)
class StepUse:
    """What is live while an operator runs."""

    step: int
    subgraph: int
    operator: int
    opcode: str
    live_bytes: int


@dataclass(frozen=True, slots=True)
class SharedBytes:
    """An input and an output, by position, that lie on the same bytes."""

    input: int
    output: int
    size: int


@dataclass(frozen=True, slots=True)
class Strategies:
    """The bytes of activations and scratch under each way of allocating them."""

    no_reuse: int
    no_reuse_inplace: int
    dynamic: int
    dynamic_inplace: int
    static: int
    static_inplace: int


@dataclass(frozen=True, slots=True)
class MemoryReport(Report):
    """What one model takes on one device."""

    model: str | None
    device: str
    arena: ArenaSize
    minimum_set_by: str
    estimates: tuple[str, ...]
    """Why the arena's figures may be off. They are exact if there is no reason."""
    tail_parts: Mapping[str, int]
    flash: Flash
    firmware: Footprint
    """What TFLM takes beside the model and its arena."""
    lower_bound: int
    """No head is smaller for this order of operators, unless live tensors overlap."""
    peak: StepUse | None
    peak_buffers: tuple[PlacedBuffer, ...]
    shared: tuple[SharedBytes, ...]
    overwritten_inputs: tuple[int, ...]
    """The positions of the inputs that a run may overwrite."""
    strategies: Strategies
    operators: tuple[StepUse, ...]
    buffers: tuple[PlacedBuffer, ...]
    basis: str = ""
    """What the arena's figures rest on, such as "measured on an emulator"."""
    library: str | None = None
    """The library that the figures are for, with its date; None for compiled C."""
    notes: tuple[str, ...] = ()
    """What else to know about the device."""
    ram_budget: int | None = None
    """The device's RAM, or its profile's budget for the arena."""
    flash_budget: int | None = None
    is_compiled: bool = False
    """If so, a step is one call on some rows of a layer, and a buffer is a block of rows."""
