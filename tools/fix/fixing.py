"""From a model that a device refuses or miscomputes to one that it gets right."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import Any

from microtwin import devices
from microtwin.devices import NOT_REGISTERED, Device, DeviceSource, OperatorSource
from microtwin.devices.latency import count_instructions
from microtwin.interpreter import Cause, Finding, Verdict
from microtwin.passes import InputShapes, Rewrite, compare, with_input_shapes
from microtwin.passes.repair import Fidelity, Stage, allowed_repairs, fix_flags, repair_model
from microtwin.schema import DEFAULT_LIMITS, Limits, Model, ModelSource, names_wrong_arguments
from microtwin.static_alloc import OFFLINE_PLAN
from microtwin.tools.check.budgets import Budgets
from microtwin.tools.check.checking import judge
from microtwin.tools.check.needs import Measurements
from microtwin.tools.common.on_device import gather_findings
from microtwin.tools.common.records import Report
from microtwin.tools.common.setup import Setup, parse_budget
from microtwin.tools.fix import accounting
from microtwin.tools.fix.accounting import AppliedRepair, OutputError
from microtwin.tools.inputs import random_inputs

_BUDGET_ADVICE = {
    Cause.RAM: "To repair it all the same, pass a larger --ram. Then try optimize --split",
    Cause.FLASH: "To repair it all the same, pass a larger --flash. Then try optimize --strip",
}
_RESIZED = AppliedRepair("input-shape", "gave open inputs their sizes", Fidelity.EXACT, (), None, 0)


@dataclass(frozen=True, slots=True)
class FixReport(Report):
    """What `fix_model` repaired, and what is left. Places are the original's; sizes are bytes."""

    device: str | None
    """The device's name; None for the pinned TFLM, whose arena is given for cortex-m4."""
    library: str | None
    """The library that the model was judged by, with its date."""
    passed: bool
    """Whether no blocker remains."""
    repairs: tuple[AppliedRepair, ...]
    remaining: tuple[Finding, ...]
    """The blockers that no repair removed."""
    warnings: tuple[Finding, ...]
    """The warnings that no repair removed."""
    new_operators: tuple[str, ...]
    """The operators to add to the firmware's resolver."""
    unused_operators: tuple[str, ...]
    arena_before: int | None
    arena_after: int | None
    flash_before: int
    flash_after: int
    code_before: int
    """TFLM's code, for the operators that the firmware registers."""
    code_after: int
    instructions_before: int | None
    """The instructions of one run; None where the build has no counts, or refuses the original."""
    instructions_after: int | None
    errors: tuple[OutputError, ...]
    """Each output's error, unless every repair is exact."""
    runs: int
    """The number of inputs on which the errors were measured."""
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Fixed:
    """What `fix_model` returns."""

    data: bytes | None = field(repr=False)
    """The new file: the old one if it needs nothing, and None if a blocker remains."""
    report: FixReport


@names_wrong_arguments
def fix_model(
    model: ModelSource,
    device: DeviceSource = None,
    *,
    inexact: bool = False,
    inputs: Iterable[Any] | None = None,
    input_shapes: InputShapes | None = None,
    skip: Iterable[str] = (),
    ram: int | str | None = None,
    flash: int | str | None = None,
    operators: OperatorSource | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Fixed:
    """Repair what `check` finds, and verify the result beside the original.

    `inexact` allows repairs that change the numbers. Their error is measured on `inputs`, which
    holds the arrays of each run, or else on random ones. `skip` names repairs to leave out.
    `input_shapes` gives sizes to the open axes of inputs, which it names or numbers from 0.
    The budgets and `operators` are those of `check_model`.
    """
    repairs = allowed_repairs(inexact, [skip] if isinstance(skip, str) else list(skip))
    setup = Setup.of(device, limits=limits, operators=operators)
    setup.require_tflm("fix")
    original, target = setup.load(model), setup.device
    sized = with_input_shapes(original, input_shapes, limits) if input_shapes else original
    graph = setup.graph(sized)
    stages = repair_model(graph, target, partial(gather_findings, device=target), repairs)
    last = stages[-1]
    # What is wrong with a C array's declaration does not concern the file that we write.
    new = setup.load(last.total.model.data)
    budgets = Budgets(parse_budget(ram), parse_budget(flash))
    checked = judge(Measurements(devices.as_graph(new, limits)), setup, budgets)
    had, has = ({op.name for s in m.subgraphs for op in s.operators} for m in (original, new))
    restate = partial(_restate, original=original, rewrite=last.total, had=had)
    notes = [*_verify(stages), *_losses(original, new)] if checked.passed else []
    notes += _hints(stages, target, inexact)
    differs = checked.passed and any(stage.fidelity != Fidelity.EXACT for stage in stages)
    errors, runs = accounting.measure_errors(stages, inputs) if differs else ((), 0)
    if differs and not runs:
        notes.append("the model fails on those inputs, so the error is unknown. Name others")
    report = FixReport(
        device=checked.device,
        library=checked.library,
        passed=checked.passed,
        repairs=(*[_RESIZED] * bool(input_shapes), *accounting.account_for(stages, target)),
        remaining=tuple(map(restate, checked.blockers)),
        warnings=tuple(map(restate, checked.warnings)),
        new_operators=tuple(sorted(has - had)),
        unused_operators=tuple(sorted(had - has)),
        arena_before=accounting.arena_of(graph, target),
        arena_after=accounting.arena_of(last.graph, target),
        flash_before=len(original.data),
        flash_after=len(new.data),
        code_before=devices.measure_footprint(graph, setup.chip).code,
        code_after=checked.firmware.code,
        instructions_before=_instructions(stages[0], target),
        instructions_after=_instructions(last, target),
        errors=errors,
        runs=runs,
        notes=tuple(notes),
    )
    return Fixed(new.data if checked.passed else None, report)


def _restate(finding: Finding, original: Model, rewrite: Rewrite, had: set[str]) -> Finding:
    """Return a finding on the new model in terms of the original, which `had` these operators."""
    if finding.defect == NOT_REGISTERED and finding.location.opcode not in had:
        message = f"its repair needs {finding.location.opcode}, but {finding.message}"
        finding = replace(finding, message=message)
    where = accounting.in_original(original, rewrite.trace(finding.location))
    fix = _BUDGET_ADVICE.get(finding.cause) if finding.blocks else None
    return replace(finding, location=where, fix=fix or finding.fix)


def _hints(stages: Sequence[Stage], device: Device, inexact: bool) -> Iterator[str]:
    last, examine = stages[-1], partial(gather_findings, device=device)
    could_do_more = last.blockers and not inexact
    if could_do_more and "--inexact" in fix_flags(last.graph, device, examine).values():
        yield "--inexact repairs the rest, and reports how far that moves the outputs"
    if any(finding.cause in (Cause.HYBRID, Cause.FLOAT16) for finding in stages[0].findings):
        yield "microtwin quantize makes this model int8, which is smaller than float32"


def _instructions(stage: Stage, device: Device) -> int | None:
    refused = any(finding.verdict != Verdict.TFLM_MISBEHAVES for finding in stage.blockers)
    return None if refused else count_instructions(stage.graph, device)


def _verify(stages: Sequence[Stage]) -> Iterator[str]:
    """Compare across each stretch of exact repairs. Yields a note if no run could be compared."""

    def is_comparable(pair: tuple[Stage, Stage]) -> bool:
        return pair[0].is_supported and pair[1].fidelity == Fidelity.EXACT

    for comparable, pairs in groupby(pairwise(stages), is_comparable):
        starts, ends = zip(*pairs, strict=True)
        old, rewrite = starts[0].graph, reduce(Rewrite.followed_by, (end.step for end in ends))
        settings = old.arithmetic.name, random_inputs, old.limits
        if comparable and not compare(old.stored_model, rewrite, *settings):
            yield "the model fails on random inputs, so its outputs were not compared"


def _losses(old: Model, new: Model) -> Iterator[str]:
    if old.declaration:
        yield "this is the model that the C array spells. microtwin export writes a sound array"
    ends = ([m.main.tensors[i] for i in (*m.main.inputs, *m.main.outputs)] for m in (old, new))
    for was, now in zip(*ends, strict=True):
        if was.type != now.type:
            name = was.signature_name or was.name
            yield f"{name!r} is now {now.type}, not {was.type}. Change the firmware to match"
    lost = [name for name in old.metadata if name not in new.metadata]
    if OFFLINE_PLAN in lost:
        yield "its offline plan no longer fits, and was dropped. Run microtwin optimize again"
    elif lost:
        yield f"the metadata {', '.join(lost)} names operators by their old places, and was dropped"
