"""Printing. Names from a model stay text: no markup, and no control characters."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from microtwin.tools.common.records import strict_json
from microtwin.tools.io.text import one_line, plain


def say(text: object = "") -> None:
    print(plain(text))


def say_each(kind: str, lines: Iterable[object]) -> None:
    for line in lines:
        say(f"{kind}: {line}")


def warn(text: object, kind: str = "warning") -> None:
    print(f"{kind}: {plain(text)}", file=sys.stderr)


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `progress(done, total)`, which moves a bar if there is a terminal."""
    from rich import console, progress

    errors = console.Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), unit
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task(unit, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with numbers aligned right. Nothing is wrapped or cut, so that grep works."""
    rows = list(rows)
    cells = [list(map(_cell, row)) for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(headers))]
    for row in cells:
        columns = zip(row, widths, numeric, strict=True)
        padded = (text.rjust(n) if right else text.ljust(n) for text, n, right in columns)
        print("  ".join(padded).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else one_line(value)


def print_json(value: object) -> None:
    """Print records and arrays as strict JSON. A float that is not finite becomes null."""
    print(json.dumps(json.loads(strict_json(value)), indent=2))


def print_json_rows(others: Mapping[str, object], key: str, rows: Iterable[object]) -> None:
    """Print JSON with the other fields, then under `key` a list of any length, a row to a line."""
    head = json.dumps(json.loads(strict_json({**others, key: []})), indent=2)
    sys.stdout.write(head.rpartition("]")[0])
    for number, row in enumerate(rows):
        sys.stdout.write(f"{',' if number else ''}\n    {strict_json(row)}")
    print("\n  ]\n}")
