"""The self-contained HTML page."""

from collections.abc import Sequence
from math import log10

from microtwin.tools.io.templates import render
from microtwin.tools.memory import tables
from microtwin.tools.memory.report import MemoryReport

_MOST_TICKS = 8


def render_page(reports: Sequence[MemoryReport], *, same_scale: bool = False) -> str:
    """One page with each model's map of the arena, its curve of live bytes and its tables.

    With `same_scale`, as for one model before and after `optimize`, all maps share their axis.
    """
    heights = [max(report.arena.head, report.lower_bound, 1) for report in reports]
    heights = [max(heights)] * len(heights) if same_scale else heights
    return render(
        "microtwin.tools.memory",
        "page.html",
        comparison=tables.comparison_table(reports) if len(reports) > 1 else None,
        sections=list(map(_section, reports, heights)),
    )


def _section(report: MemoryReport, height: int) -> dict[str, object]:
    steps = 1 + max((buffer.last_step for buffer in report.buffers), default=0)
    labelled = report.operators[:: _tick_spacing(len(report.operators) / 2)]
    return {
        "report": report,
        "steps": max(steps, 1),
        "height": height,
        "byte_ticks": range(0, height + 1, _tick_spacing(height)),
        "step_ticks": labelled,
        "summary": tables.summary_tables(report),
        "details": [tables.peak_table(report), tables.operator_table(report)],
        "remarks": tables.remarks(report),
    }


def _tick_spacing(span: float) -> int:
    """The smallest of 1, 2, 5, 10, 20 and so on that leaves few ticks."""
    decade: int = 10 ** int(log10(max(span / _MOST_TICKS, 1)))
    return next(decade * step for step in (1, 2, 5, 10) if decade * step * _MOST_TICKS >= span)
