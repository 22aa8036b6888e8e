"""The report of `optimize`, with the further searches that some of its figures take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from microtwin import devices
from microtwin.devices import ArenaSize, Device
from microtwin.devices.latency import count_instructions
from microtwin.interpreter import Graph
from microtwin.passes import Change, Rewrite, added_findings, planning, splitting
from microtwin.passes.simplify import other_libraries
from microtwin.passes.splitting import Bottleneck
from microtwin.static_alloc import INSTALL_OR_TOOLS, has_or_tools
from microtwin.tools.common.on_device import OnDevice, gather_findings, judge_findings
from microtwin.tools.common.plans import safe_for
from microtwin.tools.common.records import Report
from microtwin.tools.optimize.pipeline import Optimization, OptimizePipeline

_CMSIS_NN_DEVICE = "cortex-m4-cmsis-nn"
_NOTABLE_SLOWDOWN = 0.25
_HINT_EFFORT = 0.15
"""A second search shows what an int8 input would gain. It need not find the last percent."""


@dataclass(frozen=True, slots=True)
class Costs:
    """What a model takes besides its arena."""

    flash: int
    """The file's bytes, without the kernels' code."""
    code: int
    """TFLM's code, for the operators that the firmware registers."""
    operators: int
    multiply_adds: int
    instructions: int | None
    """The instructions of one run, as `latency` predicts them; None without formulas."""


@dataclass(frozen=True, slots=True)
class OptimizeReport(Report):
    """What `optimize_model` changed, and what that gains and costs. All sizes are in bytes."""

    device: str
    library: str
    """The library that the figures are for, with its date."""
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
    """The tensors of the original's main subgraph that stay intact to the end of a run."""
    keep_cost: int
    """What keeping them adds to the head."""
    file_growth: int
    warnings: tuple[str, ...]
    build: str
    """What the file was made for, as it records."""
    costs_before: Costs
    costs_after: Costs
    changes: tuple[Change, ...]
    new_operators: tuple[str, ...]
    """The operators to add to the firmware's resolver."""
    kept_as: tuple[int, ...]
    """The kept tensors' indices in the new file."""
    bound_by: Bottleneck | None
    """What keeps a split from going lower; None without `split`, or if `ram` was met."""
    int8_input_minimum: int | None
    """If a float input is the bound: an arena that a quick search reaches with an int8 one."""
    ram: int | None
    fits: bool
    """Whether the new minimum is within `ram`."""
    on_device: OnDevice
    """Whether the device computes what the new file means."""


def report_on(job: OptimizePipeline, result: Optimization, new: Graph, runs: int) -> OptimizeReport:
    """Describe `new`, the written file, which was compared with the original in so many runs."""
    old, request, device = job.graph, job.request, job.request.device
    arena, bound = result.planned.arena, result.planned.placement.lower_bound
    made = planning.read_assumptions(new.model) or planning.Assumptions(request.level, request.kept)
    judged = judge_findings(gather_findings(new, device), device.name)
    costs = _costs(old, device), _costs(new, device)
    warnings = [*_search_warnings(result, job.split), *filter(None, [judged.warning])]
    if not runs:
        warnings.append("the model fails on random inputs, so its outputs were not compared")
    if not request.build and made.level != planning.Level.OVERLAP:
        warnings += _cmsis_nn_warnings(old, new)
    warnings += _slowdown(*costs)
    if job.split and not (job.ram and arena.minimum <= job.ram):
        warnings += _held_back_by_resolver(job, arena.minimum)
    kept, surviving = sorted(request.kept), result.rewrite.origins.surviving()
    free = job.rerun(request=replace(request, kept=frozenset())) if kept else result.planned
    return OptimizeReport(
        device=device.name,
        library=device.build.title,
        level=int(made.level),
        safe_for=safe_for(new, made.level, device) + _new_defects(old, new, result.rewrite),
        before=devices.measure_arena(old, device).figures,
        after=arena.figures,
        estimates=arena.estimates,
        lower_bound=0 if result.is_unchanged else min(bound, arena.head),
        optimal=arena.head <= bound and not result.is_unchanged,
        reordered=planning.REORDERED in result.rewrite.changes,
        kept=tuple(kept),
        keep_cost=max(arena.head - free.arena.head, 0),
        file_growth=len(new.model.data) - len(old.model.data),
        warnings=tuple(warnings),
        build=made.build,
        costs_before=costs[0],
        costs_after=costs[1],
        changes=result.rewrite.changes,
        new_operators=tuple(sorted(_operators(new) - _operators(old))),
        kept_as=tuple(surviving[index] for index in kept if index in surviving),
        bound_by=result.bottleneck,
        int8_input_minimum=_with_int8_input(job, result.bottleneck),
        ram=job.ram,
        fits=job.ram is None or arena.minimum <= job.ram,
        on_device=judged,
    )


def _operators(graph: Graph) -> set[str]:
    return {node.name for node in graph.all_nodes}


def _costs(graph: Graph, device: Device) -> Costs:
    code = devices.measure_footprint(graph, device).code
    work = splitting.multiply_adds(graph), count_instructions(graph, device)
    return Costs(len(graph.model.data), code, len(graph.all_nodes), *work)


def _held_back_by_resolver(job: OptimizePipeline, reached: int) -> Iterator[str]:
    """Yield what splitting would reach with operators that the firmware does not register."""
    device = job.request.device
    if not (firmware := device.build.firmware):
        return
    unlimited = replace(device, build=replace(device.build, firmware=None))
    free = job.rerun(request=replace(job.request, device=unlimited))
    missing = sorted(_operators(free.graph).difference(firmware.operators, _operators(job.graph)))
    if missing and free.arena.minimum < reached:
        yield (
            f"{firmware.name} does not register {', '.join(missing)}, with which the arena "
            f"would shrink to {free.arena.minimum:,} bytes"
        )


def _with_int8_input(job: OptimizePipeline, bottleneck: Bottleneck | None) -> int | None:
    is_bound = bottleneck and bottleneck.kind == "input"
    if not (is_bound and (rewrite := splitting.with_int8_inputs(job.graph.stored_model))):
        return None
    narrow, request = Graph(rewrite.model, limits=job.graph.limits), job.request.after(rewrite)
    return job.rerun(graph=narrow, request=request, ram=None, effort=_HINT_EFFORT).arena.minimum


def _search_warnings(result: Optimization, split: bool) -> Iterator[str]:
    arena, placement = result.planned.arena, result.planned.placement
    if result.is_unchanged:
        yield "all that was found needs a larger arena than the file does, so its plan stays"
    if result.is_held_back:
        yield "pass --device to allow more simplifications, which some kernel libraries miscompute"
    if placement.stopped_by_clock:
        yield "the clock stopped the exact search early, so another run may give another plan"
    if arena.head > placement.lower_bound and not (split or has_or_tools()):
        yield f"an exact search with OR-Tools may find a smaller plan. {INSTALL_OR_TOOLS}"


def _slowdown(before: Costs, after: Costs) -> Iterator[str]:
    growth = (after.instructions or 0) / (before.instructions or 1) - 1
    if growth > _NOTABLE_SLOWDOWN:
        yield f"a run takes {growth:.0%} more instructions. A larger --ram finds a cheaper split"


def _new_defects(old: Graph, new: Graph, rewrite: Rewrite) -> str:
    """Return a clause that names the other builds whose defects the rewritten operators meet."""
    names = []
    for other in other_libraries() if rewrite.changes else ():
        before, after = (devices.device_findings(graph, other) for graph in (old, new))
        names += [other.name] * any(added_findings(before, after, rewrite))
    return f", except that it meets new defects on {', '.join(names)}" if names else ""


def _cmsis_nn_warnings(old: Graph, new: Graph) -> Iterator[str]:
    """Warn a user who named no device if the plan is worse under the common CMSIS-NN."""
    device = devices.load_device(_CMSIS_NN_DEVICE)
    before, after = (devices.measure_arena(graph, device).minimum for graph in (old, new))
    fix = f"For such a build, pass --device {device.name}"
    if after > before:
        yield f"under CMSIS-NN, this plan raises the minimum from {before:,} to {after:,}. {fix}"
    if planning.audit_plan(new, device):
        yield f"under CMSIS-NN, a scratch buffer would overwrite a kept tensor. {fix}"
