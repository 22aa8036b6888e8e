"""The self-contained HTML page."""

from collections.abc import Iterator, Sequence
from math import log10

from microtwin.tools.io.templates import render
from microtwin.tools.memory import tables
from microtwin.tools.memory.report import MemoryReport

_MOST_TICKS = 8


def render_page(reports: Sequence[MemoryReport], *, same_scale: bool = False) -> str:
    """Return one page with each model's whole arena, its live bytes, its flash and its tables.

    With `same_scale`, the reports are one model before and after a change, and stand side by side.
    """
    alike = [reports if same_scale else [report] for report in reports]
    return render(
        "microtwin.tools.memory",
        "page.html",
        answer=_answer(reports[-1], reports[0] if same_scale else None),
        side_by_side=same_scale and len(reports) == 2,
        comparison=tables.comparison_table(reports) if len(reports) > 1 else None,
        sections=list(map(_section, reports, alike)),
    )


def _answer(report: MemoryReport, before: MemoryReport | None = None) -> str:
    size, budget = report.arena.minimum, report.ram_budget
    about = "about " * bool(report.estimates)
    text = f"On {report.device} it needs an arena of {about}{size:,} bytes"
    if budget is None:
        text += ", with no budget set"
    elif size > budget:
        text += f", {size - budget:,} over the budget of {budget:,}"
    else:
        text += f", {size / max(budget, 1):.0%} of the budget of {budget:,}"
    if before is None:
        head, apart = report.arena.head, report.strategies.no_reuse
        return f"{text}; by reusing bytes its tensors take {head:,} in place of {apart:,}."
    saved, old = before.arena.minimum - size, before.arena.minimum
    change = f"saves {saved:,} ({saved / old:.0%}) of" if saved >= 0 else f"adds {-saved:,} to"
    return f"{text}; this {change} the {old:,} that it needed before."


def _section(report: MemoryReport, alike: Sequence[MemoryReport]) -> dict[str, object]:
    flash, code = report.flash, report.firmware.code
    height = max(max(each.arena.minimum, each.lower_bound, 1) for each in alike)
    peak = max(max(each.lower_bound, 1) for each in alike)
    steps = 1 + max((buffer.last_step for buffer in report.buffers), default=0)
    # A chart of the page's full width has room for twice the ticks of one beside another.
    operators_per_tick = _tick_spacing(len(report.operators) / (1 if alike[1:] else 2))
    return {
        "report": report,
        "answer": _answer(report),
        "steps": max(steps, 1),
        "height": height,
        "bands": list(_bands(report)),
        "byte_ticks": range(0, height + 1, _tick_spacing(height)),
        "peak": peak,
        "live_ticks": range(0, peak + 1, _tick_spacing(2 * peak)),
        "step_ticks": report.operators[::operators_per_tick],
        "flash": {"weights": flash.weights, "structure": flash.structure, "code": code},
        "flash_scale": max(each.flash.total + each.firmware.code for each in alike),
        "summary": tables.summary_tables(report),
        "details": [tables.peak_table(report), tables.operator_table(report)],
        "remarks": tables.remarks(report),
    }


def _bands(report: MemoryReport) -> Iterator[tuple[str, str, int, int]]:
    """Yield the kind, name, size and offset of what lies above the tensors.

    The tail grows down from the arena's end, and what is only borrowed lies beneath it.
    """
    offset, spare = report.arena.head, report.arena.minimum - report.arena.used
    borrowed = f"only needed while {report.minimum_set_by}" if spare >= 16 else "padding"
    tail = [("overhead", tables.TAIL_PARTS[part], n) for part, n in report.tail_parts.items()]
    for kind, name, size in (("borrowed", borrowed, spare), *reversed(tail)):
        if size > 0:
            yield kind, name, size, offset
        offset += size


def _tick_spacing(span: float) -> int:
    """Return the smallest of 1, 2, 5, 10, 20 and so on that leaves few ticks."""
    decade: int = 10 ** int(log10(max(span / _MOST_TICKS, 1)))
    return next(decade * step for step in (1, 2, 5, 10) if decade * step * _MOST_TICKS >= span)
