"""Several models' verdicts as one table, for a terminal or for a pull request."""

import html
import re
from collections.abc import Iterator, Sequence

from microtwin.devices.latency import rounded_time
from microtwin.tools.check import CheckReport, CheckSurvey
from microtwin.tools.cli.terminal import print_table, say
from microtwin.tools.cli.verdicts import describe_findings, summarize_findings
from microtwin.tools.io.text import one_line

_HEADERS = ("model", "verdict", "runs", "fits", "arena", "flash", "ms")
_FIRST_FIGURE = _HEADERS.index("arena")
_ANSWERS = {True: "yes", False: "no", None: ""}
_MARKUP = re.compile(r"[\\`*|\[\]~$#!@]|(?<![^\W_])_|_(?![^\W_])")


def print_survey(survey: CheckSurvey, compared: bool) -> None:
    cells = list(_table(survey, compared))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    headers, *rows = (
        [*row[:_FIRST_FIGURE], *map(str.rjust, row[_FIRST_FIGURE:], widths[_FIRST_FIGURE:])]
        for row in cells
    )
    print_table(headers, rows)
    for report in survey.models:
        if report.blockers or report.warnings:
            say(f"\n{report.model}")
        for kind, findings in (("blocker", report.blockers), ("warning", report.warnings)):
            for line in describe_findings(kind, findings):
                say(f"  {line}")
    say()
    for remark in (*_remarks(survey), _verdict(survey)):
        say(remark)


def print_markdown(survey: CheckSurvey, compared: bool) -> None:
    headers, *rows = _table(survey, compared)
    rule = ["---" if column < _FIRST_FIGURE else "--:" for column in range(len(headers))]
    say(f"**{_escaped(_verdict(survey))}**\n")
    for row in (headers, rule, *([_escaped(cell) for cell in row] for row in rows)):
        say(f"| {' | '.join(row)} |")
    lines = [
        f"{report.model}, {kind}: {line}"
        for report in survey.models
        for kind, findings in (("blocker", report.blockers), ("warning", report.warnings))
        for line in summarize_findings(findings)
    ]
    say()
    for line in (*lines, *(each.error for each in survey.unreadable), *_remarks(survey)):
        say(f"- {_escaped(line)}")


def _escaped(text: str) -> str:
    """An underscore inside a word is no markup, and stays bare."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(text), quote=False))


def _table(survey: CheckSurvey, compared: bool) -> Iterator[Sequence[str]]:
    changes = ("arena change", "flash change", "ms change") if compared else ()
    yield (*_HEADERS, *changes)
    for report in survey.models:
        yield (*_figures(report), *(_changes(report) if compared else ()))
    blanks = [""] * (len(_HEADERS) + len(changes) - 2)
    yield from ((str(each.model), "unreadable", *blanks) for each in survey.unreadable)
    yield from ((str(model), "removed", *blanks) for model in survey.removed)


def _figures(report: CheckReport) -> list[str]:
    return [
        str(report.model),
        "PASS" if report.passed else "FAIL",
        _ANSWERS[report.runs],
        _ANSWERS[report.fits],
        f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}" if report.arena else "",
        f"{report.flash_bytes:,}",
        rounded_time(report.milliseconds.likely) if report.milliseconds else "",
    ]


def _changes(report: CheckReport) -> list[str]:
    if (change := report.change) is None:
        return ["added", "", ""]
    sizes = ("" if n is None else f"{n:+,}" if n else "0" for n in (change.arena, change.flash))
    ms = change.milliseconds
    return [*sizes, "" if ms is None else "+" * (ms > 0) + rounded_time(ms)]


def _remarks(survey: CheckSurvey) -> Iterator[str]:
    if not survey.models:
        return
    first = survey.models[0]
    budgets = {"RAM": first.ram_budget, "flash": first.flash_budget}
    stated = [f"{size:,} bytes of {name}" for name, size in budgets.items() if size is not None]
    stated += [f"{first.ms_budget:g} ms"] if first.ms_budget else []
    yield f"Budget for each model: {', '.join(stated) or 'none'}"
    yield f"Arena in bytes on {first.device or 'cortex-m4'}: {first.basis}"
    for basis in dict.fromkeys(report.time_basis for report in survey.models if report.time_basis):
        yield f"Time: {basis}"
    for note in dict.fromkeys(note for report in survey.models for note in report.notes):
        yield f"Note: {note}"


def _verdict(survey: CheckSurvey) -> str:
    passing = sum(report.passed for report in survey.models)
    count = len(survey.models) + len(survey.unreadable)
    device = survey.models[0].device if survey.models else None
    target = device or "TFLM's reference kernels"
    return f"{'PASS' if survey.passed else 'FAIL'} for {target} ({passing} of {count} models pass)"
