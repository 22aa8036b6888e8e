"""Several models' or devices' verdicts as one table, for a terminal or for a pull request."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from microtwin.devices.latency import rounded_time
from microtwin.tools.check import CheckReport, CheckSurvey, DeviceSurvey
from microtwin.tools.cli.terminal import print_table, say
from microtwin.tools.cli.verdicts import describe_findings, summarize_findings
from microtwin.tools.io.text import one_line

_HEADERS = ("model", "verdict", "runs", "fits", "arena", "flash", "ms")
_FIRST_FIGURE = _HEADERS.index("arena")
_MOST_DETAILED = 8
"""Up to this many devices, their findings follow the table."""
_ANSWERS = {True: "yes", False: "no", None: ""}
_MARKUP = re.compile(r"[\\`*|\[\]~$#!@]|(?<![^\W_])_|_(?![^\W_])")


def print_models(survey: CheckSurvey, compared: bool, markdown: bool) -> None:
    reports, errors = survey.models, [each.error for each in survey.unreadable] * markdown
    notes = [*errors, *_remarks(survey)]
    _print(
        list(_table(survey, compared)),
        {str(r.model): r for r in reports},
        notes,
        _verdict(survey),
        markdown,
    )


def print_devices(survey: DeviceSurvey, markdown: bool) -> None:
    """Print a row for each device, with the ids of the findings that fail it."""
    reports = survey.devices
    compiled = ("compiled", "its arena", "its flash", "its ms")
    table: list[Sequence[str]] = [("device", *_HEADERS[1:], *compiled, "why not")]
    for report in reports:
        _, *figures = _figures(report, report.firmware.code)
        twin = [""] * len(compiled)
        if other := report.compiled:
            _, verdict, _, _, *sizes = _figures(other, other.firmware.code)
            twin = [
                verdict + " in PSRAM" * other.needs_psram,
                *(sizes if other.arena else twin[1:]),
            ]
        failed = report.blockers or (() if report.passed else report.warnings)
        causes = ", ".join(dict.fromkeys(finding.defect for finding in failed))
        table.append((str(report.device), *figures, *twin, causes))
    notes = [
        "The first figures are under TFLM, and the others after `microtwin compile`",
        "Sizes are bytes. Flash is the model and the code, and ms is the likely time",
        "`about` marks an estimate. Check one device for its budgets, basis and advice",
    ]
    if len(reports) <= _MOST_DETAILED:
        notes += [f"Library of {r.device}: {r.library}" for r in reports if r.library]
    passing = sum(report.passed for report in reports)
    verdict = "PASS" if survey.passed else "FAIL"
    verdict += f" for {reports[0].model} ({passing} of {len(reports)} devices pass)"
    detailed = {str(r.device): r for r in reports} if len(reports) <= _MOST_DETAILED else {}
    _print(table, detailed, notes, verdict, markdown)


def _print(
    table: Sequence[Sequence[str]],
    reports: Mapping[str, CheckReport],
    notes: Sequence[str],
    verdict: str,
    markdown: bool,
) -> None:
    """Print a table, then the findings of `reports`, then the notes."""
    is_figure = [i >= _FIRST_FIGURE and name != "why not" for i, name in enumerate(table[0])]
    found = [
        (name, kind, findings)
        for name, report in reports.items()
        for kind, findings in (("blocker", report.blockers), ("warning", report.warnings))
        if findings
    ]
    if markdown:
        say(f"**{_escaped(verdict)}**\n")
        rule = ["--:" if figure else "---" for figure in is_figure]
        for row in (table[0], rule, *([_escaped(cell) for cell in row] for row in table[1:])):
            say(f"| {' | '.join(row)} |")
        say()
        lines = (f"{n}, {k}: {line}" for n, k, each in found for line in summarize_findings(each))
        for line in (*lines, *notes):
            say(f"- {_escaped(line)}")
        return
    columns = zip(zip(*table, strict=True), is_figure, strict=True)
    widths = [max(map(len, column)) * figure for column, figure in columns]
    headers, *rows = ([*map(str.rjust, row, widths)] for row in table)
    print_table(headers, rows)
    for name, group in groupby(found, itemgetter(0)):
        say(f"\n{name}")
        for line in (line for _, kind, each in group for line in describe_findings(kind, each)):
            say(f"  {line}")
    say()
    for line in (*notes, verdict):
        say(line)


def _escaped(text: str) -> str:
    """Escape text for Markdown. An underscore inside a word is not markup, and stays bare."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(text), quote=False))


def _table(survey: CheckSurvey, compared: bool) -> Iterator[Sequence[str]]:
    changes = ("arena change", "flash change", "ms change") if compared else ()
    yield (*_HEADERS, *changes)
    for report in survey.models:
        yield (*_figures(report), *(_changes(report) if compared else ()))
    blanks = [""] * (len(_HEADERS) + len(changes) - 2)
    yield from ((str(each.model), "unreadable", *blanks) for each in survey.unreadable)
    yield from ((str(model), "removed", *blanks) for model in survey.removed)


def _figures(report: CheckReport, code: int = 0) -> list[str]:
    return [
        str(report.model),
        "PASS" if report.passed else "FAIL",
        _ANSWERS[report.runs],
        "in PSRAM" if report.fits and report.needs_psram else _ANSWERS[report.fits],
        f"{'about ' * bool(report.estimates)}{report.arena.minimum:,}" if report.arena else "",
        f"{'about ' * bool(code and report.firmware.estimated)}{report.flash_bytes + code:,}",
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
    yield "Flash is the model alone; the budget also counts the code"
    for report in survey.models:
        if (twin := report.compiled) and twin.passed and twin.arena:
            yield f"Compiling would do for {report.model}, in {twin.arena.minimum:,} bytes"
    if first.library:
        yield f"Library: {first.library}"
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
