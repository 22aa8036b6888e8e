"""Printing findings, and the other lines that several verdicts share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from microtwin.devices import method_name
from microtwin.interpreter import Cause, Finding
from microtwin.tools.cli.terminal import say, warn
from microtwin.tools.common.names import short_name
from microtwin.tools.common.on_device import OnDevice

_FIGURES = re.compile(r"\[[^\]]*\]|\d[\d.,e+-]*")
_MOST_LISTED = 8


def print_findings(findings: Sequence[Finding], indent: str = "") -> None:
    """Print each kind of finding once, with the other places that have it, and its fix."""
    for blocks, fix in dict.fromkeys((finding.blocks, finding.fix) for finding in findings):
        for first, *others in _by_fault(f for f in findings if (f.blocks, f.fix) == (blocks, fix)):
            say(f"{indent}{severity(first)}: {_placed(first)}")
            if others:
                say(f"{indent}  and {len(others):,} more like it: {_places(others)}")
            if first.doubt:
                say(f"{indent}  not certain: {first.doubt}")
        if fix:
            say(f"{indent}  fix: {fix}")


def summarize_findings(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield one line for each kind of finding."""
    for first, *others in _by_fault(findings):
        more = f" (and {len(others):,} more like it)" if others else ""
        yield f"{severity(first)}: {_placed(first)}{more}. {first.fix or ''}".rstrip()


def severity(finding: Finding) -> str:
    return "blocker" if finding.blocks else "warning"


def verdict(passed: bool, device: str | None) -> str:
    target = device or "TFLM's reference kernels"
    return f"{'PASS' if passed else 'FAIL'} for {target}"


def describe_change(
    before: float | None, after: float, form: Callable[[float], str] = "{:,}".format
) -> str:
    return form(after) if before is None else f"{form(before)} -> {form(after)}"


def _by_fault(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        same_for_any_operator = finding.cause in (Cause.ENCODING, Cause.DEVICE, Cause.SHAPE)
        operator = None if same_for_any_operator else finding.location.opcode
        wording = _FIGURES.sub("", finding.message)
        groups[finding.defect, operator, wording, finding.doubt].append(finding)
    return list(groups.values())


def _placed(finding: Finding) -> str:
    where = finding.location
    name = None if finding.layer or not where.tensor_name else short_name(where.tensor_name)
    place = str(replace(where, file=None, subgraph=where.subgraph or None, tensor_name=name))
    place = f"layer {finding.layer!r}, {place}" if finding.layer else place
    return f"{place}: {finding.message}" if place else finding.message


def _places(findings: Sequence[Finding]) -> str:
    places = list(dict.fromkeys(map(_short_place, findings)))
    return ", ".join(places[:_MOST_LISTED]) + (", ..." if places[_MOST_LISTED:] else "")


def _short_place(finding: Finding) -> str:
    where = finding.location
    if finding.layer:
        return f"layer {finding.layer!r}"
    return f"tensor {where.tensor}" if where.operator is None else f"operator {where.operator}"


def warn_about_device(result: OnDevice | None) -> None:
    if result and result.warning:
        warn(result.warning)


def resolver_advice(operators: Sequence[str]) -> str:
    """Return the sentence that names the resolver's calls for these new operators."""
    calls = ", ".join(f"{method_name(name)}()" for name in operators)
    return f"Add {calls} to your resolver." if calls else "Your resolver needs no new operator."
