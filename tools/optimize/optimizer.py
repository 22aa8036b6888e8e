"""From a model to the same network in a smaller arena, and the report on it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import isfinite

from microtwin.devices import (
    ArenaSize,
    Device,
    DeviceSource,
    OperatorSource,
    device_findings,
    load_device,
    measure_arena,
    measure_footprint,
    parse_size,
)
from microtwin.devices.latency import count_instructions
from microtwin.interpreter import Graph, Verdict, unsupported_model
from microtwin.passes import Change, Rewrite, added_findings, verify
from microtwin.passes.planning import (
    REORDERED,
    Assumptions,
    Level,
    Request,
    audit_plan,
    find_tensors,
    read_assumptions,
    recorded_origins,
)
from microtwin.passes.simplify import other_libraries
from microtwin.passes.splitting import (
    DEFAULT_EXTRA_WORK,
    Bottleneck,
    multiply_adds,
    with_int8_inputs,
)
from microtwin.schema import (
    DEFAULT_LIMITS,
    Limits,
    MicrotwinError,
    ModelSource,
    UsageError,
    names_wrong_arguments,
)
from microtwin.static_alloc import DEFAULT_TIME_LIMIT, INSTALL_OR_TOOLS, Progress, has_or_tools
from microtwin.tools.common.on_device import OnDevice, gather_findings, judge_findings
from microtwin.tools.common.plans import build_to_record, device_of_build, recorded_build, safe_for
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup
from microtwin.tools.inputs import random_inputs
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
    """The tensors of the original's main subgraph that stay intact to the end of a run."""
    keep_cost: int
    """What keeping them adds to the head."""
    file_growth: int
    warnings: tuple[str, ...]
    build: str = ""
    """What the file was made for, as it records."""
    costs_before: Costs | None = None
    costs_after: Costs | None = None
    changes: tuple[Change, ...] = ()
    new_operators: tuple[str, ...] = ()
    """The operators to add to the firmware's resolver."""
    kept_as: tuple[int, ...] = ()
    """The kept tensors' indices in the new file."""
    bound_by: Bottleneck | None = None
    """What keeps a split from going lower; None without `split`, or if `ram` was met."""
    int8_input_minimum: int | None = None
    """If a float input is the bound: an arena that a quick search reaches with an int8 one."""
    ram: int | None = None
    fits: bool = True
    """Whether the new minimum is within `ram`."""
    on_device: OnDevice = field(default_factory=OnDevice)
    """Whether the device computes what the new file means."""


@dataclass(frozen=True, slots=True)
class Optimized:
    """A new model, and what it gains."""

    data: bytes = field(repr=False)
    """The new file."""
    report: OptimizeReport


@names_wrong_arguments
def optimize_model(
    model: ModelSource,
    *,
    inplace: bool = False,
    overlap: bool = False,
    split: bool = False,
    extra_work: float = DEFAULT_EXTRA_WORK,
    ram: str | int | None = None,
    strip: bool = False,
    simplify: bool = True,
    faster: bool = False,
    device: DeviceSource = None,
    operators: OperatorSource | None = None,
    keep_inputs: bool = False,
    keep: Iterable[str | int] = (),
    reorder: bool = True,
    time_limit: float = DEFAULT_TIME_LIMIT,
    progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Optimized:
    """Plan the arena, write the plan into a copy of the model, and verify the copy.

    `simplify` first removes waste where that costs no arena and no new operator. `faster` also
    spends those, within `ram`, on fewer instructions.

    `split` rewrites layers into tiles and groups of channels, with at most `extra_work`
    percent more multiply-adds; it implies `inplace`. `ram` implies `split`, and asks for the
    cheapest rewrite that fits; if none does, the result is the smallest and `report.fits` is false.
    `strip` drops what no firmware reads; alone, it keeps an earlier plan's level and kept tensors.
    No rewrite goes beyond `operators`, which are all that the firmware registers.

    `keep` names tensors of the main subgraph, or gives their indices. `time_limit` is the seconds
    for the exact search, which runs if OR-Tools is installed; 0 turns it off. The searches call
    `progress(head, lower_bound)` as they improve.
    """
    budget = None if ram is None else parse_size(ram)
    split = split or budget is not None
    level = Level.OVERLAP if overlap else Level.INPLACE if inplace or split else Level.PACK
    setup = Setup.of(device, limits=limits, operators=operators)
    setup.require_tflm("optimize")
    _check_request(level, setup, time_limit, extra_work)
    graph = Graph(setup.load(model), limits=limits)
    if not setup.device_name and (recorded := device_of_build(recorded_build(graph.model))):
        own = replace(recorded.build, firmware=setup.device.build.firmware)
        setup = Setup.of(replace(recorded, build=own), limits=limits)
    target = setup.chip
    if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
        raise unsupported_model(graph.model.source, unsupported)
    kept = find_tensors(graph.model, [keep] if isinstance(keep, str) else keep)
    kept.update(graph.model.main.inputs if keep_inputs else ())
    build = build_to_record(graph, target) if setup.device_name else ""
    if strip and level == Level.PACK and not audit_plan(graph, target):
        earlier = read_assumptions(graph.model) or Assumptions(level, frozenset())
        level, kept = earlier.level, kept | earlier.kept
    origins = recorded_origins(graph.model)
    request = Request(target, level, frozenset(kept), reorder, bool(origins), origins, build)
    seconds = time_limit / (2 if kept else 1) if has_or_tools() else 0
    pipeline = OptimizePipeline(
        simplify, faster, strip, split, extra_work, budget or 0, seconds, progress
    )
    result = pipeline.run(graph, request)
    if faults := audit_plan(result.planned.graph, target):
        message = f"the new plan is unsafe: {faults[0].location}: {faults[0].message}"
        raise MicrotwinError(message, fix="This is a bug in microtwin; nothing was written")
    verified = verify(graph.stored_model, result.rewrite, target, random_inputs, limits)

    new, arena, bound = verified.graph, result.planned.arena, result.planned.placement.lower_bound
    made = read_assumptions(new.model) or Assumptions(level, request.kept)
    judged = judge_findings(gather_findings(new, target), target.name)
    warnings = [*_warnings(result, split), *filter(None, [judged.warning])]
    if not verified.runs:
        warnings.append("the model fails on random inputs, so its outputs were not compared")
    if not setup.device_name and made.level != Level.OVERLAP:
        warnings += _cmsis_nn_warnings(graph, new)
    miscomputed = _miscomputed_elsewhere(graph, new, result.rewrite)
    costs = _costs(graph, target), _costs(new, target)
    warnings += _slowdown(*costs)
    aside, surviving = replace(pipeline, progress=None), result.rewrite.origins.surviving()
    if split and not (budget and arena.minimum <= budget):
        warnings += _held_back_by_resolver(aside, graph, request, result)
    added = {node.name for node in new.all_nodes} - {node.name for node in graph.all_nodes}
    report = OptimizeReport(
        device=target.name,
        level=int(made.level),
        safe_for=safe_for(new, made.level, target) + miscomputed,
        before=measure_arena(graph, target).figures,
        after=arena.figures,
        estimates=arena.estimates,
        lower_bound=0 if result.is_unchanged else min(bound, arena.head),
        optimal=arena.head <= bound and not result.is_unchanged,
        reordered=REORDERED in result.rewrite.changes,
        kept=tuple(sorted(kept)),
        keep_cost=_keep_cost(aside, graph, request, result),
        file_growth=len(new.model.data) - len(graph.model.data),
        warnings=tuple(warnings),
        build=made.build,
        costs_before=costs[0],
        costs_after=costs[1],
        changes=result.rewrite.changes,
        new_operators=tuple(sorted(added)),
        kept_as=tuple(surviving[index] for index in sorted(kept) if index in surviving),
        bound_by=result.bottleneck,
        int8_input_minimum=_with_int8_input(
            replace(aside, ram=0, effort=_HINT_EFFORT), graph, request, result
        ),
        ram=budget,
        fits=budget is None or arena.minimum <= budget,
        on_device=judged,
    )
    return Optimized(new.model.data, report)


def _check_request(level: Level, setup: Setup, time_limit: float, extra_work: float) -> None:
    device = setup.device
    if level == Level.OVERLAP and not setup.device_name:
        raise UsageError(
            "--overlap needs a device, as its plan gives wrong outputs under any other library",
            fix="Pass --device; `microtwin devices` lists them",
        )
    if level == Level.OVERLAP and device.build.library.aliasing.safe_offset is None:
        raise UsageError(
            "--overlap relies on the kernels' loop order, which is not known for "
            f"the {device.kernels} kernels of {device.name}",
            fix="Use --inplace or --split",
        )
    if not (isfinite(time_limit) and time_limit >= 0):
        raise UsageError(f"the time limit is {time_limit}, but must be 0 or more seconds")
    if not 0 <= extra_work <= 1e6:
        raise UsageError(f"the extra work is {extra_work}, but must be 0 to a million percent")


def _held_back_by_resolver(
    pipeline: OptimizePipeline, graph: Graph, request: Request, result: Optimization
) -> Iterator[str]:
    """Yield what splitting would reach with operators that the firmware does not register."""
    device = request.device
    if not (firmware := device.build.firmware):
        return
    unlimited = replace(device, build=replace(device.build, firmware=None))
    free = pipeline.run(graph, replace(request, device=unlimited)).planned
    had = {*firmware.operators, *(node.name for node in graph.all_nodes)}
    missing = sorted({node.name for node in free.graph.all_nodes} - had)
    if missing and free.arena.minimum < result.planned.arena.minimum:
        yield (
            f"{firmware.name} does not register {', '.join(missing)}, with which the arena "
            f"would shrink to {free.arena.minimum:,} bytes"
        )


def _keep_cost(
    pipeline: OptimizePipeline, graph: Graph, request: Request, result: Optimization
) -> int:
    if not request.kept:
        return 0
    free = pipeline.run(graph, replace(request, kept=frozenset()))
    return max(result.planned.arena.head - free.planned.arena.head, 0)


def _with_int8_input(
    pipeline: OptimizePipeline, graph: Graph, request: Request, result: Optimization
) -> int | None:
    is_bound = result.bottleneck and result.bottleneck.kind == "input"
    if not (is_bound and (rewrite := with_int8_inputs(graph.stored_model))):
        return None
    narrow = Graph(rewrite.model, limits=graph.limits)
    return pipeline.run(narrow, request.after(rewrite)).planned.arena.minimum


def _costs(graph: Graph, device: Device) -> Costs:
    work = multiply_adds(graph), count_instructions(graph, device)
    return Costs(
        len(graph.model.data), measure_footprint(graph, device).code, len(graph.all_nodes), *work
    )


def _warnings(result: Optimization, split: bool) -> Iterator[str]:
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


def _miscomputed_elsewhere(old: Graph, new: Graph, rewrite: Rewrite) -> str:
    """Return a clause that names the other builds whose defects the rewritten operators meet."""
    names = []
    for other in other_libraries() if rewrite.changes else ():
        before, after = (device_findings(graph, other) for graph in (old, new))
        names += [other.name] * any(added_findings(before, after, rewrite))
    return f", except that it meets new defects on {', '.join(names)}" if names else ""


def _cmsis_nn_warnings(old: Graph, new: Graph) -> Iterator[str]:
    """Warn a user who named no device if the plan is worse under the common CMSIS-NN."""
    device = load_device(_CMSIS_NN_DEVICE)
    before, after = (measure_arena(graph, device).minimum for graph in (old, new))
    fix = f"For such a build, pass --device {device.name}"
    if after > before:
        yield f"under CMSIS-NN, this plan raises the minimum from {before:,} to {after:,}. {fix}"
    if audit_plan(new, device):
        yield f"under CMSIS-NN, a scratch buffer would overwrite a kept tensor. {fix}"
