"""A report's tables, for the terminal, the page and CSV alike."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from microtwin.tools.memory.report import MemoryReport

_TAIL_PARTS = {
    "allocator": "TFLM's allocator",
    "tensors": "tensor records",
    "nodes": "operator records",
    "options": "operators' options",
    "operator_data": "kernels' own data",
    "prepared": "rescale tables and the like",
    "scratch_handles": "scratch handles",
    "variables": "state",
    "inputs_outputs": "input and output records",
}
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, slots=True)
class Table:
    headers: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]


def summary_tables(report: MemoryReport) -> list[Table]:
    arena, flash, sizes = report.arena, report.flash, astuple(report.strategies)
    needed = f"kTensorArenaSize; TFLM needs the most while {report.minimum_set_by}"
    figures = [
        ("head", arena.head, "activations and scratch"),
        ("tail", arena.tail, "what persists"),
        ("used", arena.used, "arena_used_bytes()"),
        ("minimum", arena.minimum, needed),
    ]
    strategies = zip(("no reuse", "dynamic", "static"), sizes[::2], sizes[1::2], strict=True)
    stored = [("weights", flash.weights), ("structure", flash.structure), ("total", flash.total)]
    return [
        Table(("arena", "bytes", ""), figures),
        Table(("tail", "bytes"), [(_TAIL_PARTS[k], v) for k, v in report.tail_parts.items() if v]),
        Table(("flash", "bytes"), stored),
        Table(("strategy", "bytes", "in place"), list(strategies)),
    ]


def operator_table(report: MemoryReport) -> Table:
    several = any(use.subgraph for use in report.operators)
    return Table(
        ("#", "operator", "live bytes", ""),
        [
            (
                f"{use.subgraph}:{use.operator}" if several else use.operator,
                use.opcode,
                use.live_bytes,
                "peak" if use == report.peak else "",
            )
            for use in report.operators
        ],
    )


def peak_table(report: MemoryReport) -> Table:
    rows = [(b.tensor, b.type, b.size, b.offset, b.name) for b in report.peak_buffers]
    return Table(("live at the peak", "type", "bytes", "offset", "name"), rows)


def remarks(report: MemoryReport) -> list[str]:
    lines = [f"Lower bound: {report.lower_bound:,} bytes, unless live tensors overlap."]
    lines += (
        f"Input {pair.input} and output {pair.output} share {pair.size:,} bytes."
        for pair in report.shared
    )
    lines += (
        f"A run overwrites input {position}: set it again every time."
        for position in report.overwritten_inputs
    )
    return lines + [f"Estimated: {reason}." for reason in report.estimates]


def comparison_table(reports: Sequence[MemoryReport]) -> Table:
    arena = "head", "tail", "used", "minimum"
    return Table(
        ("model", "device", *arena, "lower_bound", "flash", "weights", "estimated"),
        [
            (
                *(report.model, report.device, *astuple(report.arena), report.lower_bound),
                *(report.flash.total, report.flash.weights, "yes" if report.estimates else "no"),
            )
            for report in reports
        ],
    )


def as_csv(table: Table) -> str:
    """Text that a spreadsheet would evaluate gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell

    text = io.StringIO()
    csv.writer(text).writerows([table.headers, *(map(as_text, row) for row in table.rows)])
    return text.getvalue()
