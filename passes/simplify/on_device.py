"""Keeping those simplifications that pay on a device."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from microtwin.devices import Device, device_findings, load_device, measure_arena
from microtwin.devices.latency import relative_cost
from microtwin.interpreter import Graph
from microtwin.passes.planning.planner import Request
from microtwin.passes.rewrite import Rewrite
from microtwin.passes.simplify import rules, sweeps
from microtwin.passes.simplify.sweeps import SIMPLIFICATIONS, Place, Simplification, Simplified
from microtwin.passes.simplify.tables import TableRule
from microtwin.schema import OPERATOR_METADATA
from microtwin.static_alloc import ALIGNMENT

_LIBRARIES = (
    "cortex-m4-cmsis-nn",
    "cortex-m55-cmsis-nn",
    "esp32",
    "esp32-s3",
    "esp32-s3@1.3.3+1.1.2",
    "esp32-p4",
)
_MOST_TRIALS = 16
"""For one sweep, to find the places where it pays if it does not pay everywhere."""
_SPARE_ARENA = 64
"""What a step may give back of the arena that earlier ones saved, for the records of constants."""
_SPARE_FLASH = 4096
"""What stored constants may add to the file, beyond the arena that they save."""
_GROWN_ARENA, _GROWN_WORK = 2 / 3, 1.1
"""Growing kernels may add a tenth to the instructions, if it takes a third off the arena."""
_TYPICAL_RAM = 256 * 1024
"""For a core that has no RAM of its own."""
_GROW = Simplification("grow-kernel", "fold PAD by growing a kernel with zeros", rules.grow_kernel)


class _Figures(NamedTuple):
    arena: int
    """The peak of the live bytes, plus the tail."""
    work: float
    flash: int
    operators: frozenset[str]


class DeviceSimplifier:
    """Simplifies a model step by step, and takes no step that gives an operator a finding."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._request, self._device = request, request.device
        if graph.arithmetic.name != (arithmetic := self._device.build.arithmetic):
            graph = Graph(graph.stored_model, arithmetic=arithmetic, limits=graph.limits)
        self._first = self.current = Simplified.of(graph, request.kept)
        self._figures, self._findings = cache(self._measure), cache(device_findings)
        self._ram: float | None = None
        self.savings: dict[str, float] = defaultdict(float)
        """The instructions, or cycles, that each action has saved."""
        self.is_held_back = False
        """Whether a step was left out only because the user named no device."""

    @property
    def rewrite(self) -> Rewrite:
        return self.current.reported()

    def make_free(self) -> None:
        """Make the simplifications that cost no arena, no instructions and no new operator."""
        self.current = sweeps.until_stable(self.current, SIMPLIFICATIONS, self._sweep)

    def make_faster(self, ram: float) -> None:
        """Make all that save instructions, tables included, while the arena stays within `ram`."""
        self._ram = ram
        simplified = sweeps.until_stable(self.current, SIMPLIFICATIONS, self._sweep)
        rule = TableRule(simplified.graph, replace(self._request, kept=simplified.kept))
        step = Simplification("table", "look 8-bit functions up in tables", rule)
        self.current = self._sweep(simplified, step)

    def grow_kernels(self) -> None:
        """Fold the largest PADs by growing kernels, if the arena falls enough to be worth it."""
        start, nodes = self.current, self.current.graph.nodes
        places = _try_everywhere(start, _GROW)[1]
        places.sort(key=lambda place: -nodes[place[0]][place[1]].data.nbytes)
        for count in range(1, min(len(places), _MOST_TRIALS) + 1):
            trial = start.swept(_GROW, places[:count])
            first, best, new = map(self._figures, (self._first, self.current, trial))
            # A model that is still too large needs splitting, which weighs these folds itself.
            small = min(_GROWN_ARENA * first.arena, self._device.ram or _TYPICAL_RAM)
            allowed = first.work * (_GROWN_WORK if new.arena <= small else 1)
            pays = new.arena < 0.98 * best.arena and new.work <= allowed
            if pays and self._is_sound(start, trial):
                self.current = trial

    def _sweep(self, start: Simplified, step: Simplification) -> Simplified:
        """Apply the step everywhere if that pays, or else at the places that bisection finds."""
        everywhere, places = _try_everywhere(start, step)
        best, chosen, pending = start, list[Place](), [places] * bool(places)
        for tried, group in enumerate(pending):
            trial = start.swept(step, [*chosen, *group]) if tried else everywhere
            if trial is not start and self._pays(best, trial) and self._is_sound(start, trial):
                self.savings[step.action] += self._figures(best).work - self._figures(trial).work
                best, chosen = trial, [*chosen, *group]
            elif (half := len(group) // 2) and len(pending) < _MOST_TRIALS:
                pending += group[:half], group[half:]
        return best

    def _pays(self, before: Simplified, after: Simplified) -> bool:
        old, new = self._figures(before), self._figures(after)
        if self._ram is not None:
            return new.work < old.work and new.arena <= max(old.arena, self._ram)
        saved = old.arena - new.arena
        fits = saved >= -_SPARE_ARENA and new.arena <= self._figures(self._first).arena
        cheap = fits and new.flash - old.flash <= saved + _SPARE_FLASH
        return cheap and new.work <= old.work and new.operators <= old.operators

    def _is_sound(self, before: Simplified, after: Simplified) -> bool:
        for device in devices_to_respect(self._request):
            if not self._faults(after, device) <= self._faults(before, device):
                self.is_held_back |= device is not self._device
                return False
        return True

    def _faults(self, simplified: Simplified, device: Device) -> set[Hashable]:
        """Return a key for each finding. On another device, only the operator counts."""
        return {
            (where.subgraph, where.operator, device is self._device and finding.defect)
            for finding in self._findings(simplified.graph, device)
            if finding.defect != "operator-data-spill"  # A spare tensor mends it afterwards.
            if (where := simplified.rewrite.trace(finding.location))
        }

    def _measure(self, simplified: Simplified) -> _Figures:
        graph = simplified.graph
        needs = replace(self._request, kept=simplified.kept).needs(graph)
        constants = {t for node in graph.all_nodes for t in node.inputs if t.is_constant}
        return _Figures(
            needs.problem(graph.model).peak * ALIGNMENT + measure_arena(graph, self._device).tail,
            relative_cost(graph, self._device),
            sum(tensor.stored_bytes for tensor in constants),
            frozenset(node.name for node in graph.all_nodes),
        )


@cache
def other_libraries() -> list[Device]:
    return list(map(load_device, _LIBRARIES))


def devices_to_respect(request: Request) -> list[Device]:
    """Return the request's device and, if the user named none, one for each other library."""
    return [request.device, *(() if request.build else other_libraries())]


def _try_everywhere(start: Simplified, step: Simplification) -> tuple[Simplified, list[Place]]:
    """Return the result of a sweep and its places: none if metadata names operators by place."""
    pinned = any(name in start.graph.model.metadata for name in OPERATOR_METADATA)
    result = start if pinned else start.swept(step)
    return result, [] if result is start else list(result.done[-1][1])
