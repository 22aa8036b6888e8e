"""What every job's report can do: turn into plain data, and show as tables in a notebook."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from html import escape
from typing import Any

import numpy as np

from microtwin.tools.io.text import plain

_MOST_ROWS = 40
_LONGEST_CELL = 300


def as_fields(record: Any, *left_out: str) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record) if f.name not in left_out}


def strict_json(value: object) -> str:
    """Return records and arrays as JSON. A float that is not finite becomes null."""
    try:
        return json.dumps(value, default=_to_json, allow_nan=False)
    except ValueError:
        lenient = json.dumps(value, default=_to_json)
        return json.dumps(json.loads(lenient, parse_constant=lambda name: None))


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return as_fields(value)
    return str(value)


class Report:
    """The base of the dataclasses that jobs return."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as dicts, lists, strings and numbers, with the keys of `--json`."""
        data: dict[str, Any] = json.loads(strict_json(self._shown()))
        return data

    def _shown(self) -> dict[str, Any]:
        return as_fields(self)

    def _repr_html_(self) -> str:
        data = self.to_dict()
        lists = {k: v for k, v in data.items() if type(v) is list and v and type(v[0]) is dict}
        figures = _flat({key: value for key, value in data.items() if key not in lists})
        tables = [_table(type(self).__name__, [], [[*pair] for pair in figures])]
        for key, records in lists.items():
            rows = [dict(_flat(record)) for record in records[:_MOST_ROWS]]
            columns = [*dict.fromkeys(column for row in rows for column in row)]
            cut = f" (the first {len(rows)} of {len(records):,})" if records[_MOST_ROWS:] else ""
            tables.append(_table(key + cut, columns, [[*map(row.get, columns)] for row in rows]))
        return plain("".join(tables))


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield prefix + key, value


def _table(caption: str, headers: list[str], rows: list[list[Any]]) -> str:
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "".join(
        f"<tr>{''.join(f'<td>{_cell(value)}</td>' for value in row)}</tr>" for row in rows
    )
    return f"<table><caption>{escape(caption)}</caption><tr>{head}</tr>{body}</table>"


def _cell(value: Any) -> str:
    if isinstance(value, list):  # A finding stands for its message.
        value = "; ".join(
            str(v.get("message", v) if isinstance(v, dict) else v) for v in value[:_MOST_ROWS]
        )
    formats = {int: "{:,}", float: "{:.4g}", type(None): ""}
    text = formats.get(type(value), "{}").format(value)
    return escape(text[:_LONGEST_CELL]) + "..." * (len(text) > _LONGEST_CELL)
