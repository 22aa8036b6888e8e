"""Applying repairs until none is called for. One repair may lead into the next defect."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from microtwin.devices import NOT_REGISTERED, Device, device_findings, device_scratch, measure_arena
from microtwin.interpreter import Finding, Graph, Verdict
from microtwin.passes.builder import graph_like
from microtwin.passes.repair import catalog
from microtwin.passes.repair.catalog import SPARE_TENSOR, STORE_SHAPES, Fidelity, Repair
from microtwin.passes.repair.editing import RepairEdit
from microtwin.passes.repair.layers import in_channel_groups
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.passes.verification import finding_kind, written
from microtwin.schema import Limits, Op

_MOST_ROUNDS = 64
"""Only repairs that undo each other would take so many."""
_SMALL_SCRATCH = 4096

Examine = Callable[[Graph], Sequence[Finding]]


@dataclass(frozen=True, slots=True)
class Stage:
    """A model on the way from the original to the repaired one."""

    graph: Graph
    findings: Sequence[Finding]
    step: Rewrite
    """The rewrite from the stage before."""
    total: Rewrite
    """The rewrite from the original."""
    fidelity: Fidelity = Fidelity.EXACT
    dry: bool = False
    """Whether only the findings are wanted, so that no model need become a file."""

    @property
    def is_supported(self) -> bool:
        """Whether microtwin can run this model."""
        return not self.graph.findings_of(Verdict.UNSUPPORTED)

    @property
    def blockers(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocks]


@np.errstate(all="ignore")  # Absurd scales overflow here as in the kernels; verifying shows it.
def repair_model(
    graph: Graph, device: Device, examine: Examine, repairs: Sequence[Repair], dry: bool = False
) -> list[Stage]:
    """Return the original, then the model after each repair. `examine` gives the findings."""
    first = _first_stage(graph, examine, dry)
    stages = [first, *_apply(first, repairs, examine)]
    if culprit := _needs_unregistered(stages):
        others = [repair for repair in repairs if repair.name != culprit]
        if not (retried := repair_model(graph, device, examine, others, dry))[-1].blockers:
            return retried
    if stages[-1].blockers:
        # The repair of a mere warning may need an operator that this build lacks.
        needed = [replace(repair, blockers_only=True) for repair in repairs]
        modest = [first, *_apply(first, needed, examine)]
        return stages if modest[-1].blockers else modest
    if thin := _with_less_scratch(stages, device, examine):
        longer = [*stages, thin, *_apply(thin, repairs, examine)]
        if len(longer[-1].findings) <= len(stages[-1].findings):
            return min(stages, longer, key=lambda s: measure_arena(s[-1].graph, device).minimum)
    return stages


def with_spare_tensor(
    rewrite: Rewrite, devices: Iterable[Device], limits: Limits
) -> tuple[Rewrite, Graph]:
    """Add a spare tensor if the number of tensors sets off a defect. Return the graph too."""
    graph = Graph(rewrite.model, limits=limits)
    for device in devices:
        examine = partial(device_findings, device=device)
        for stage in _apply(_first_stage(graph, examine), [SPARE_TENSOR], examine):
            rewrite, graph = rewrite.followed_by(stage.step), stage.graph
    return rewrite, graph


def _needs_unregistered(stages: Sequence[Stage]) -> str | None:
    """Return the first repair that brought in an operator which the firmware does not register."""
    missing = {f.location.opcode for f in stages[-1].blockers if f.defect == NOT_REGISTERED}
    missing -= {node.name for node in stages[0].graph.all_nodes}
    culprits = (s for s in stages if any(node.name in missing for node in s.graph.all_nodes))
    return next((stage.step.changes[-1].name for stage in culprits), None)


def _first_stage(graph: Graph, examine: Examine, dry: bool = False) -> Stage:
    start = Rewrite.unchanged(graph.stored_model)
    return Stage(graph, examine(graph), start, start, dry=dry)


def _apply(stage: Stage, repairs: Sequence[Repair], examine: Examine) -> Iterator[Stage]:
    for _ in range(_MOST_ROUNDS):
        # A repair that declines leaves the round as it was.
        edits = cache(partial(RepairEdit, stage.graph, stage.findings))
        for repair in repairs:
            offered = [finding for finding in stage.findings if repair.addresses(finding)]
            if done := offered and repair.apply(edit := edits(repair.stores_shapes), offered):
                break
        else:
            return
        changes = [
            Change(made.name, made.description, finding.location)
            for made, findings in ((STORE_SHAPES, edit.stale), (repair, done))
            for finding in findings
        ]
        stage = _next_stage(stage, edit, changes, examine, repair.fidelity)
        yield stage


def _next_stage(
    stage: Stage, edit: RepairEdit, changes: list[Change], examine: Examine, fidelity: Fidelity
) -> Stage:
    old = stage.graph
    step = edit.finish(changes)
    if not stage.dry:
        step = replace(step, model=written(step.model, old.limits))
    graph = graph_like(old, step.model)
    return Stage(graph, examine(graph), step, stage.total.followed_by(step), fidelity, stage.dry)


def _with_less_scratch(stages: Sequence[Stage], device: Device, examine: Examine) -> Stage | None:
    """Split the convolutions made of dense layers, if the library copies their weights to RAM."""
    first, last = stages[0], stages[-1]
    opcodes = {node.operator.opcode for node in first.graph.all_nodes}
    if len(stages) == 1 or Op.FULLY_CONNECTED not in opcodes:
        return None
    allowed = max(measure_arena(first.graph, device).head // 2, _SMALL_SCRATCH)
    edit, changes = RepairEdit(last.graph, last.findings), []
    for (subgraph, index), requests in device_scratch(last.graph, device).items():
        node = last.graph.nodes[subgraph][index]
        origin = last.total.origins.operators[subgraph][index]
        was = first.graph.nodes[subgraph][origin or 0].operator.opcode
        if (was, node.operator.opcode) != (Op.FULLY_CONNECTED, Op.CONV_2D):
            continue
        count = min(-(-sum(requests) // allowed), node.output.shape[3])
        if count > 1 and edit.rewrite(node, partial(in_channel_groups, count=count, share=True)):
            description = "split such a convolution by its outputs, so that it needs less scratch"
            changes.append(Change("less-scratch", description, node.location()))
    return _next_stage(last, edit, changes, examine, Fidelity.EXACT) if changes else None


def fix_flags(graph: Graph, device: Device, examine: Examine) -> dict[Finding, str]:
    """Return the flags, "" or "--inexact", with which `fix` writes a model that lacks each finding.

    It is empty if a blocker would remain, since `fix` then writes nothing.
    """
    for flags in ("", "--inexact"):
        repairs = catalog.allowed_repairs(inexact=bool(flags))
        stages = repair_model(graph, device, examine, repairs, dry=True)
        last = stages[-1]
        if not last.blockers:
            left = {finding_kind(f, last.total.trace(f.location)) for f in last.findings}
            found = stages[0].findings
            return {f: flags for f in found if finding_kind(f, f.location) not in left}
    return {}
