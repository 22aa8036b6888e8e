"""Several models' or devices' verdicts as one table, for a terminal or for a pull request."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence

from microtwin.devices.latency import rounded_time
from microtwin.tools.check import CheckReport, CheckSurvey, DeviceSurvey
from microtwin.tools.cli.terminal import print_table, say
from microtwin.tools.cli.verdicts import print_findings, summarize_findings, verdict
from microtwin.tools.io.text import one_line

_HEADERS = ("verdict", "runs", "fits", "arena", "flash", "ms")
_TEXT_COLUMNS = ("model", "device", "verdict", "runs", "fits", "why not")
_MOST_DETAILED = 8
"""Up to this many devices, their findings follow the table."""
_ANSWERS = {True: "yes", False: "no", None: ""}
_MARKUP = re.compile(r"[\\`*|\[\]~$#!@]|(?<![^\W_])_|_(?![^\W_])")


def print_models(survey: CheckSurvey, compared: bool, markdown: bool) -> None:
    """Print a row for each model, with its change since the baseline if `compared`."""
    reports = survey.models
    changes = ("arena change", "flash change", "ms change") if compared else ()
    blanks = [""] * (len(_HEADERS) + len(changes) - 1)
    table = [
        ("model", *_HEADERS, *changes),
        *((str(r.model), *_figures(r), *(_changes(r) if compared else ())) for r in reports),
        *((str(each.model), "unreadable", *blanks) for each in survey.unreadable),
        *((str(model), "removed", *blanks) for model in survey.removed),
    ]
    errors = [each.error for each in survey.unreadable] if markdown else []
    passing, count = sum(r.passed for r in reports), len(reports) + len(survey.unreadable)
    summary = verdict(survey.passed, reports[0].device if reports else None)
    summary += f" ({passing} of {count} models pass)"
    notes = [*errors, *_remarks(reports)] if reports else errors
    _print(table, {str(r.model): r for r in reports}, notes, summary, markdown)


def print_devices(survey: DeviceSurvey, markdown: bool) -> None:
    """Print a row for each device, with the ids of the findings that fail it."""
    reports = survey.devices
    compiled = ("compiled", "its arena", "its flash", "its ms")
    table: list[Sequence[str]] = [("device", *_HEADERS, *compiled, "why not")]
    for report in reports:
        figures, twin = _figures(report, report.firmware.code), [""] * len(compiled)
        if other := report.compiled:
            outcome, _, _, *sizes = _figures(other, other.firmware.code)
            twin = [
                outcome + " in PSRAM" * other.needs_psram,
                *(sizes if other.arena else twin[1:]),
            ]
        failed = report.blockers or (() if report.passed else report.warnings)
        causes = ", ".join(dict.fromkeys(finding.defect for finding in failed))
        table.append((str(report.device), *figures, *twin, causes))
    notes = [
        "The first figures are under TFLM, and the others after `microtwin compile`",
        "Sizes are bytes. Flash is the model and the code, and ms is the likely time",
        "`about` marks an estimate. Check one device for its library, budgets, basis and advice",
    ]
    detailed = {str(r.device): r for r in reports} if len(reports) <= _MOST_DETAILED else {}
    notes += [f"Library of {name}: {r.library}" for name, r in detailed.items() if r.library]
    summary = "PASS" if survey.passed else "FAIL"
    passing = sum(report.passed for report in reports)
    summary += f" for {reports[0].model} ({passing} of {len(reports)} devices pass)"
    _print(table, detailed, notes, summary, markdown)


def _print(
    table: Sequence[Sequence[str]],
    reports: Mapping[str, CheckReport],
    notes: Sequence[str],
    summary: str,
    markdown: bool,
) -> None:
    """Print a table, then the findings of `reports`, then the notes."""
    is_figure = [name not in _TEXT_COLUMNS for name in table[0]]
    found = {name: each for name, r in reports.items() if (each := r.blockers + r.warnings)}
    if markdown:
        say(f"**{_escaped(summary)}**\n")
        rule = ["--:" if figure else "---" for figure in is_figure]
        for row in (table[0], rule, *([_escaped(cell) for cell in row] for row in table[1:])):
            say(f"| {' | '.join(row)} |")
        say()
        lines = (f"{n}, {line}" for n, each in found.items() for line in summarize_findings(each))
        for line in (*lines, *notes):
            say(f"- {_escaped(line)}")
        return
    columns = zip(zip(*table, strict=True), is_figure, strict=True)
    widths = [max(map(len, column)) * figure for column, figure in columns]
    headers, *rows = ([*map(str.rjust, row, widths)] for row in table)
    print_table(headers, rows)
    for name, findings in found.items():
        say(f"\n{name}")
        print_findings(findings, "  ")
    say()
    for line in (*notes, summary):
        say(line)


def _escaped(text: str) -> str:
    """Escape text for Markdown. An underscore inside a word is not markup, and stays bare."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(text), quote=False))


def _figures(report: CheckReport, code: int = 0) -> list[str]:
    return [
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


def _remarks(reports: Sequence[CheckReport]) -> Iterator[str]:
    first = reports[0]
    budgets = {"RAM": first.ram_budget, "flash": first.flash_budget}
    stated = [f"{size:,} bytes of {name}" for name, size in budgets.items() if size is not None]
    stated += [f"{first.ms_budget:g} ms"] if first.ms_budget else []
    yield f"Budget for each model: {', '.join(stated) or 'none'}"
    yield "Flash is the model alone; the budget also counts the code"
    for report in reports:
        if (twin := report.compiled) and twin.passed and twin.arena:
            yield f"Compiling would do for {report.model}, in {twin.arena.minimum:,} bytes"
    if first.library:
        yield f"Library: {first.library}"
    yield f"Arena in bytes on {first.device or 'cortex-m4'}: {first.basis}"
    for basis in dict.fromkeys(report.time_basis for report in reports if report.time_basis):
        yield f"Time: {basis}"
    for note in dict.fromkeys(note for report in reports for note in report.notes):
        yield f"Note: {note}"
