"""From a model to the same network with a better memory plan."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import isfinite

from microtwin.interpreter.findings import Verdict, unsupported_model
from microtwin.interpreter.graph import Graph
from microtwin.schema import Limits, ModelSource, UsageError, load_model
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.reader import read_model
from microtwin.schema.writer import write_model
from microtwin.static_alloc import find_buffers, plan_greedy
from microtwin.static_alloc.buffers import BufferKey
from microtwin.static_alloc.exact import has_or_tools
from microtwin.static_alloc.offline import OFFLINE_PLAN, encode_offline_plan
from microtwin.static_alloc.packing import DEFAULT_TIME_LIMIT, INSTALL_OR_TOOLS, Progress
from microtwin.tools.devices import ArenaSize, Device, DeviceSource, load_device
from microtwin.tools.devices.arena import ArenaLayout, device_scratch, measure_arena
from microtwin.tools.optimize.audit import audit_plan
from microtwin.tools.optimize.layout import Layout
from microtwin.tools.optimize.leads import find_candidates
from microtwin.tools.optimize.levels import (
    ASSUMPTIONS,
    REFERENCE_KERNELS,
    SAFE_FOR,
    Assumptions,
    Level,
    encode_assumptions,
)
from microtwin.tools.optimize.protection import find_tensors, state_tensors
from microtwin.tools.optimize.schedule import Orders, find_orders, reordered
from microtwin.tools.optimize.verification import verify

_CMSIS_NN_DEVICE = "cortex-m4-cmsis-nn"


@dataclass(frozen=True, slots=True)
class OptimizeReport:
    """All sizes are in bytes."""

    device: str
    level: int
    safe_for: str
    """The kernel libraries under which the new file gives the same outputs."""
    before: ArenaSize
    after: ArenaSize
    estimates: tuple[str, ...]
    """Why those figures may be off. They are exact if there is no reason."""
    lower_bound: int
    """No plan of this level has a smaller head, with the operators in the order written."""
    optimal: bool
    """Whether the head equals the lower bound."""
    reordered: bool
    kept: tuple[int, ...]
    """The tensors of the main subgraph that stay intact to the end of a run."""
    keep_cost: int
    """What keeping them adds to the head."""
    file_growth: int
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Optimized:
    data: bytes = field(repr=False)
    """The new file."""
    report: OptimizeReport


def optimize_model(
    model: ModelSource,
    *,
    inplace: bool = False,
    overlap: bool = False,
    device: DeviceSource = None,
    keep_inputs: bool = False,
    keep: Iterable[str | int] = (),
    reorder: bool = True,
    time_limit: float = DEFAULT_TIME_LIMIT,
    progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Optimized:
    """Plan the arena, write the plan into a copy of the model, and verify the copy.

    `keep` names tensors of the main subgraph, or gives their indices. `time_limit` is the seconds
    for the exact search, which runs if OR-Tools is installed; 0 turns it off. That search calls
    `progress(head, lower_bound)` as it improves.
    """
    level = Level.OVERLAP if overlap else Level.INPLACE if inplace else Level.PACK
    target = load_device(device)
    _check_request(level, target, time_limit)
    graph = Graph(load_model(model, limits=limits), limits=limits)
    if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
        raise unsupported_model(graph.model.source, unsupported)
    kept = find_tensors(graph.model, [keep] if isinstance(keep, str) else keep)
    kept.update(graph.model.main.inputs if keep_inputs else ())
    before = measure_arena(graph, target)
    planner = _Planner(graph, target, level, time_limit if has_or_tools() else 0, progress)
    written = planner.write(kept, reorder)
    compared = verify(graph, written.graph, target)

    head = written.arena.head
    warnings = list(planner.warnings(written))
    if not compared:
        warnings.append("the model fails on random inputs, so its outputs were not compared")
    if device is None and level != Level.OVERLAP:
        warnings += _cmsis_nn_warnings(graph, written.graph)
    report = OptimizeReport(
        device=target.name,
        level=int(level),
        safe_for=SAFE_FOR[level],
        before=before.figures,
        after=written.arena.figures,
        estimates=written.arena.estimates,
        lower_bound=min(written.layout.lower_bound, head),
        optimal=head <= written.layout.lower_bound,
        reordered=bool(written.orders),
        kept=tuple(sorted(kept)),
        keep_cost=max(head - planner.lay_out((), reorder)[1].size, 0) if kept else 0,
        file_growth=len(written.graph.model.data) - len(graph.model.data),
        warnings=tuple(warnings),
    )
    return Optimized(written.graph.model.data, report)


def _check_request(level: Level, device: Device, time_limit: float) -> None:
    if level == Level.OVERLAP and device.kernels != REFERENCE_KERNELS:
        raise UsageError(
            "--overlap relies on the reference kernels' loop order, and would give wrong outputs "
            f"with the {device.kernels} kernels of {device.name}",
            fix="Use --inplace",
        )
    if not (isfinite(time_limit) and time_limit >= 0):
        raise UsageError(f"the time limit is {time_limit}, but must be 0 or more seconds")


@dataclass(frozen=True, slots=True)
class _Written:
    graph: Graph
    """Of the new file, as read back."""
    arena: ArenaLayout
    orders: Orders
    layout: Layout


class _Planner:
    def __init__(
        self, graph: Graph, device: Device, level: Level, seconds: float, progress: Progress | None
    ) -> None:
        self._graph, self._device, self._level = graph, device, level
        self._seconds, self._progress = seconds, progress
        self._scratch = device_scratch(graph, device)
        self._candidates = find_candidates(graph, level)
        own_plan = plan_greedy(find_buffers(graph.model, self._scratch, offline=False))
        self._unplanned = measure_arena(graph, device, plan=own_plan)

    def lay_out(self, kept: Collection[int], reorder: bool) -> tuple[Orders, Layout]:
        """The operators change places only if that lowers the head."""
        model, inputs = self._graph.model, (self._scratch, self._candidates, kept)
        orders = find_orders(self._graph, *inputs) if reorder else {}
        layout = Layout(model, *inputs)
        if orders and (other := Layout(reordered(model, orders), *inputs)).size < layout.size:
            layout = other
        else:
            orders = {}
        layout.solve(self._seconds / (2 if kept else 1), self._progress)
        return orders, layout

    def write(self, kept: Collection[int], reorder: bool) -> _Written:
        """A new file whose whole arena is no larger than with no plan, unless tensors are kept."""
        orders, layout = self.lay_out(kept, reorder)
        written = self._file(orders, layout, layout.offsets, kept)
        if orders and written.arena.minimum > self._unplanned.minimum:
            # The order also decides how much TFLM borrows while it prepares the operators.
            in_order = self.write(kept, reorder=False)
            written = min(in_order, written, key=lambda candidate: candidate.arena.minimum)
        protects = kept or any(key in layout.offsets for key in state_tensors(self._graph.model))
        if written.arena.head > self._unplanned.head and not protects:
            return self._file({}, layout, {}, kept)
        return written

    def warnings(self, written: _Written) -> Iterator[str]:
        layout = written.layout
        if layout.stopped_by_clock:
            yield "the clock stopped the exact search early, so another run may give another plan"
        if written.arena.head > layout.lower_bound and not has_or_tools():
            yield f"an exact search with OR-Tools may find a smaller plan. {INSTALL_OR_TOOLS}"
        if refused := self._graph.findings_of(Verdict.TFLM_REFUSES):
            yield f"TFLM refuses this model, whatever its plan: {refused[0]}"

    def _file(
        self,
        orders: Orders,
        layout: Layout,
        offsets: Mapping[BufferKey, int],
        kept: Collection[int],
    ) -> _Written:
        model, limits = self._graph.model, self._graph.limits
        metadata = {
            OFFLINE_PLAN: encode_offline_plan(model, offsets),
            ASSUMPTIONS: encode_assumptions(model, Assumptions(self._level, frozenset(kept))),
        }
        data = write_model(model, metadata, orders)
        graph = Graph(read_model(data, model.source, limits), limits=limits)
        return _Written(graph, measure_arena(graph, self._device), orders, layout)


def _cmsis_nn_warnings(old: Graph, new: Graph) -> Iterator[str]:
    """Whoever names no device may still have the commonest one, whose scratch buffers differ."""
    device = load_device(_CMSIS_NN_DEVICE)
    before, after = (measure_arena(graph, device).minimum for graph in (old, new))
    fix = f"For such a build, pass --device {device.name}"
    if after > before:
        yield f"under CMSIS-NN, this plan raises the minimum from {before:,} to {after:,}. {fix}"
    if audit_plan(new, device):
        yield f"under CMSIS-NN, a scratch buffer would overwrite a kept tensor. {fix}"
