"""From a model to the same network in a smaller arena."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import isfinite

from microtwin import schema
from microtwin.devices import DeviceSource, OperatorSource
from microtwin.interpreter import Graph, Verdict, unsupported_model
from microtwin.passes import planning, verify
from microtwin.passes.planning import Level, Request
from microtwin.passes.splitting import DEFAULT_EXTRA_WORK
from microtwin.schema import DEFAULT_LIMITS, Limits, MicrotwinError, ModelSource, UsageError
from microtwin.static_alloc import DEFAULT_TIME_LIMIT, Progress, has_or_tools
from microtwin.tools.common.plans import build_to_record, device_of_build, recorded_build
from microtwin.tools.common.setup import Setup, parse_budget
from microtwin.tools.inputs import random_inputs
from microtwin.tools.optimize.pipeline import OptimizePipeline
from microtwin.tools.optimize.report import OptimizeReport, report_on


@dataclass(frozen=True, slots=True)
class Optimized:
    """A new model, and what it gains."""

    data: bytes = field(repr=False)
    """The new file."""
    report: OptimizeReport


@schema.names_wrong_arguments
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
    budget = parse_budget(ram)
    split = split or budget is not None
    level = Level.OVERLAP if overlap else Level.INPLACE if inplace or split else Level.PACK
    setup = Setup.of(device, limits=limits, operators=operators)
    _check_request(level, setup, time_limit, extra_work)
    graph = Graph(setup.load(model), limits=limits)
    if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
        raise unsupported_model(graph.model.source, unsupported)
    kept = planning.find_tensors(graph.model, [keep] if isinstance(keep, str) else keep)
    kept.update(graph.model.main.inputs if keep_inputs else ())
    request = _request(graph, setup, level, frozenset(kept), reorder, strip)
    seconds = time_limit / (2 if request.kept else 1) if has_or_tools() else 0
    job = OptimizePipeline(
        graph, request, simplify, faster, strip, split, extra_work, budget, seconds, progress
    )
    result = job.run()
    if faults := planning.audit_plan(result.planned.graph, request.device):
        message = f"the new plan is unsafe: {faults[0].location}: {faults[0].message}"
        raise MicrotwinError(message, fix="This is a bug in microtwin; nothing was written")
    new = verify(graph.stored_model, result.rewrite, request.device, random_inputs, limits)
    return Optimized(new.graph.model.data, report_on(job, result, new.graph, new.runs))


def _request(
    graph: Graph, setup: Setup, level: Level, kept: frozenset[int], reorder: bool, strip: bool
) -> Request:
    """Return what to plan for. What the user left open is as an earlier `optimize` recorded it."""
    if not setup.device_name and (recorded := device_of_build(recorded_build(graph.model))):
        own = replace(recorded.build, firmware=setup.device.build.firmware)
        setup = Setup.of(replace(recorded, build=own))
    device, origins = setup.chip, planning.recorded_origins(graph.model)
    only_strips = strip and level == Level.PACK and not planning.audit_plan(graph, device)
    if only_strips and (earlier := planning.read_assumptions(graph.model)):
        level, kept = earlier.level, kept | earlier.kept
    build = build_to_record(graph, device) if setup.device_name else ""
    return Request(device, level, kept, reorder, bool(origins), origins, build)


def _check_request(level: Level, setup: Setup, time_limit: float, extra_work: float) -> None:
    setup.require_tflm("optimize")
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
