"""What a model takes on a device, under TFLM or compiled, before any budget comes in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from microtwin.devices import ArenaSize, Footprint, measure_arena, measure_footprint
from microtwin.devices.latency import Latency, estimate_latency
from microtwin.interpreter import Cause, Finding, Graph, UnsupportedModelError, Verdict
from microtwin.schema import Location, Model, ModelError
from microtwin.tools.common.on_device import gather_findings
from microtwin.tools.common.setup import Setup

if TYPE_CHECKING:
    from microtwin.tools.common.compiled import Compilations

_MOST_OPERATORS_TO_TRY = 200
"""For warnings alone, a dry run of the repairs on a larger model takes too long."""
_ALIGNMENT = 4
"""TFLM reads the flatbuffer's 32-bit fields where they lie."""


@dataclass(frozen=True, slots=True)
class Needs:
    """What a model takes under one runtime, and what keeps it from running there."""

    findings: Sequence[Finding]
    arena: ArenaSize | None
    flash: int
    footprint: Footprint
    latency: Callable[[float | None], Latency | None]
    """Returns the time of a run at a clock in MHz, or at the device's own."""
    estimates: tuple[str, ...] = ()
    repairs: Mapping[Finding, str] = field(default_factory=dict)
    """The flags with which `microtwin fix` removes each finding that it can."""


class Measurements:
    """One model's needs. Devices that have the same build and core share the work."""

    def __init__(self, graph: Graph, advise: bool = True) -> None:
        """With `advise`, repairs and rewrites are tried, so as to name those that work."""
        self.graph, self.advise = graph, advise
        self._known: dict[object, Needs] = {}

    def on(self, setup: Setup) -> Needs:
        device = setup.device
        if device.compiled:
            return _as_compiled(self.graph, setup, self._compilations)
        if (key := (device.build, device.core, device.variables_apart)) not in self._known:
            self._known[key] = _under_tflm(self.graph, setup, self.advise)
        return replace(self._known[key], latency=partial(estimate_latency, self.graph, device))

    @cached_property
    def _compilations(self) -> "Compilations":
        from microtwin.tools.common.compiled import Compilations  # Most checks need no compiler.

        return Compilations(self.graph)


def _under_tflm(graph: Graph, setup: Setup, advise: bool) -> Needs:
    target, repairs = setup.device, {}
    findings = gather_findings(graph, target)
    small = len(graph.all_nodes) <= _MOST_OPERATORS_TO_TRY
    if advise and any(finding.blocks or small for finding in findings):
        from microtwin.passes.repair import fix_flags  # Most checks need not wait for it.

        repairs = fix_flags(graph, target, partial(gather_findings, device=target))
    try:
        layout = measure_arena(graph, target)
    except ModelError as error:
        layout = None
        if not any(finding.message == error.message for finding in findings):
            findings.append(Finding(Verdict.TFLM_REFUSES, Cause.RAM, error.location, error.message))
    return Needs(
        [*findings, *_array_findings(graph.model)],
        layout.figures if layout else None,
        len(graph.model.data),
        measure_footprint(graph, setup.chip),
        partial(estimate_latency, graph, target),
        layout.estimates if layout else (),
        repairs,
    )


def _as_compiled(graph: Graph, setup: Setup, compilations: "Compilations") -> Needs:
    found = compilations.for_device(setup)
    if isinstance(found, UnsupportedModelError):
        nothing = Footprint(0, 0, 0, "it was not compiled", estimated=True)
        return Needs(found.findings, None, len(graph.model.data), nothing, lambda mhz: None)
    # What only the simplified model can run, such as an unrolled loop, is no blocker.
    kept = [finding for finding in gather_findings(graph, setup.device) if finding.reproduced]
    timed = partial(found.latency, setup.device)
    return Needs(kept, found.arena, found.program.constant_bytes, found.footprint, timed)


def _array_findings(model: Model) -> Iterator[Finding]:
    """Yield what is wrong with the declaration of the C array that held the model."""
    array, where = model.declaration, Location(model.source)
    if array is None:
        return
    fix = f"Declare it as alignas(16) const unsigned char {array.name}[], as microtwin export does"
    if not array.holds_its_bytes:
        written = "one byte" if array.written_bytes == 1 else f"{array.written_bytes} bytes"
        message = (
            f"{array.name} has {written} in each {array.element_type} element, "
            "so the compiled array is not a model"
        )
        yield Finding(Verdict.TFLM_REFUSES, Cause.ARRAY, where, message, fix)
    if array.alignment is not None and array.alignment < _ALIGNMENT:
        message = f"{array.name} is not aligned, on which many cores fault"
        doubt = "the linker may happen to align it"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
    if not array.is_const:
        message = f"{array.name} is not const, so its {len(model.data):,} bytes take RAM as well"
        doubt = "there may be RAM to spare"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.ARRAY, where, message, fix, doubt)
