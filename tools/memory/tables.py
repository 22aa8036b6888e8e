"""A report's tables, for the terminal, the page and CSV alike."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

from microtwin.tools.common.names import short_name
from microtwin.tools.io.text import spreadsheet_text
from microtwin.tools.memory.report import MemoryReport

TAIL_PARTS = {
    "allocator": "TFLM's allocator",
    "tensors": "tensor records",
    "nodes": "operator records",
    "options": "operators' options",
    "operator_data": "kernels' own data",
    "prepared": "requantisation and other tables",
    "scratch_handles": "scratch handles",
    "variables": "state",
    "inputs_outputs": "input and output records",
}


class ReportTable(NamedTuple):
    headers: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]


def summary_tables(report: MemoryReport) -> list[ReportTable]:
    arena, flash, sizes = report.arena, report.flash, astuple(report.strategies)
    beside = report.firmware
    needed = f"kTensorArenaSize; TFLM needs the most while {report.minimum_set_by}"
    figures = [
        ("tensors", arena.head, "activations and scratch: TFLM's head"),
        ("overhead", arena.tail, "TFLM's records, kernels' data and state: its tail"),
        ("used", arena.used, "arena_used_bytes()"),
        ("minimum", arena.minimum, needed),
    ]
    strategies = zip(("no reuse", "dynamic", "static"), sizes[::2], sizes[1::2], strict=True)
    stored = [("weights", flash.weights), ("structure", flash.structure)]
    stored += ("code", beside.code), ("total", flash.total + beside.code)
    if report.is_compiled:
        whole = ReportTable(("arena", "bytes", ""), [("minimum", arena.minimum, "ARENA_SIZE")])
        return [whole, ReportTable(("flash", "bytes"), [row for row in stored if row[1]])]
    overhead = [(TAIL_PARTS[part], size) for part, size in report.tail_parts.items() if size]
    outside = [("static", beside.static_ram), ("stack", beside.stack)]
    return [
        ReportTable(("arena", "bytes", ""), figures),
        ReportTable(("overhead", "bytes"), overhead),
        ReportTable(("flash", "bytes"), stored),
        ReportTable(("other RAM", "bytes"), outside),
        ReportTable(("strategy", "bytes", "in place"), list(strategies)),
    ]


def operator_table(report: MemoryReport) -> ReportTable:
    """Return a row for the first step of each operator."""
    several, rows = any(use.subgraph for use in report.operators), []
    once = {(use.subgraph, use.operator, use.opcode): use for use in reversed(report.operators)}
    for use in sorted(once.values(), key=lambda use: use.step):
        place = f"{use.subgraph}:{use.operator}" if several else use.operator
        rows.append((place, use.opcode, use.live_bytes, "peak" if use == report.peak else ""))
    return ReportTable(("#", "operator", "live bytes", ""), rows)


def peak_table(report: MemoryReport) -> ReportTable:
    rows = [(b.tensor, b.type, b.size, b.offset, short_name(b.name)) for b in report.peak_buffers]
    return ReportTable(("live at the peak", "type", "bytes", "offset", "name"), rows)


def remarks(report: MemoryReport) -> list[str]:
    bound = f"Lower bound: {report.lower_bound:,} bytes, unless live tensors overlap."
    lines = [] if report.is_compiled else [f"Library: {report.library}.", bound]
    lines += (
        f"Input {pair.input} and output {pair.output} share {pair.size:,} bytes."
        for pair in report.shared
    )
    lines += (
        f"A run overwrites input {position}: set it again every time."
        for position in report.overwritten_inputs
    )
    lines.append(f"Code, static RAM and stack: {report.firmware.basis}.")
    lines += (f"Note: {note}." for note in report.notes)
    return lines + [f"Estimated: {reason}." for reason in report.estimates]


def comparison_table(reports: Sequence[MemoryReport]) -> ReportTable:
    arena, rows = ("head", "tail", "used", "minimum"), []
    for report in reports:
        sizes = *astuple(report.arena), report.lower_bound, report.flash.total, report.flash.weights
        rows.append((report.model, report.device, *sizes, "yes" if report.estimates else "no"))
    headers = "model", "device", *arena, "lower_bound", "flash", "weights", "estimated"
    return ReportTable(headers, rows)


def as_csv(table: ReportTable) -> str:
    """Return the table as CSV. Text that a spreadsheet would evaluate gets an apostrophe."""
    writer = csv.writer(text := io.StringIO())
    for row in (table.headers, *table.rows):
        writer.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()
