"""microtwin inspect"""

from collections.abc import Iterable

from microtwin.interpreter import Verdict
from microtwin.tools.cli import options
from microtwin.tools.cli.terminal import print_json, print_table, say, warn
from microtwin.tools.common.names import short_name
from microtwin.tools.inspection import Inspection, TensorSummary, inspect_model

_MOST_OPERANDS = 4


def command(
    model: options.ModelArgument, setup: options.ModelSetup, json: options.JsonOption = False
) -> None:
    """List a model's inputs, outputs and operators."""
    found = inspect_model(model, target=setup.target, limits=setup.limits)
    if json:
        print_json(found)
    else:
        _print(model, found)
    for finding in found.findings:
        if finding.verdict == Verdict.UNSUPPORTED:
            warn(finding)
    if findings := [f for f in found.findings if f.verdict != Verdict.UNSUPPORTED]:
        blocked = any(finding.blocks for finding in findings)
        fate = "cannot run this model correctly" if blocked else "may fail on this model"
        warn(f"TFLM {fate}. `microtwin check` says why")


def _print(path: str, found: Inspection) -> None:
    say(f"{path}: {found.format}, {found.file_bytes:,} bytes")
    say(
        f"{len(found.operators):,} operators, {found.multiply_adds:,} multiply-adds, "
        f"{found.weight_bytes:,} weight bytes"
    )
    if found.stateful:
        say(f"keeps state from run to run: {found.state_bytes:,} bytes")
    if found.likely_feeds:
        feeds = " ".join(f"--feed {feed}" for feed in found.likely_feeds)
        say(f"may keep state outside, judging by the sizes of its inputs and outputs: {feeds}")
    say()
    ports = (
        (f"{role} {i}", _operands([t]), t.scale and f"{t.scale:.9g}", t.zero_point, _name(t))
        for role, tensors in (("input", found.inputs), ("output", found.outputs))
        for i, t in enumerate(tensors)
    )
    print_table(("tensor", "type and shape", "scale", "zero point", "name"), ports)
    say()
    several, rows = any(op.subgraph for op in found.operators), []
    for op in found.operators:
        place = f"{op.subgraph}:{op.index}" if several else op.index
        operands, target = map(_operands, (op.inputs, op.outputs)), op.target or "unsupported"
        rows.append((place, op.name, *operands, op.multiply_adds, op.weight_bytes, target))
    headers = "#", "operator", "inputs", "outputs", "multiply-adds", "weight bytes", "target"
    print_table(headers, rows)


def _name(tensor: TensorSummary) -> str:
    return short_name(tensor.signature_name or tensor.name)


def _operands(tensors: Iterable[TensorSummary]) -> str:
    texts = [f"{tensor.type}[{','.join(map(str, tensor.shape))}]" for tensor in tensors]
    if len(texts) > _MOST_OPERANDS:
        texts[_MOST_OPERANDS - 1 :] = [f"and {len(texts) - _MOST_OPERANDS + 1} more"]
    return " ".join(texts)
