"""The registry is complete, tested and documented. `make docs` writes docs/operators.md."""

import os
import re
from collections import defaultdict
from dataclasses import fields, is_dataclass
from functools import cache

import numpy as np

from microtwin.interpreter import CONFIGURE_CUSTOM, Graph
from microtwin.interpreter.core import type_rules
from microtwin.interpreter.core.primitives import Primitive
from microtwin.interpreter.core.registry import CONFIGURE, EXECUTE, FALLBACK
from microtwin.schema import Op, load_model
from support.generated import all_cases
from support.shared import ROOT, needs_shared, shared_json

REGISTRY = {Op(opcode).name: entry for opcode, entry in CONFIGURE.items()} | CONFIGURE_CUSTOM

PAGE = """\
# Operators

`make docs` generates this page from the registry.

A row of types reads `inputs -> outputs`. `a|b` is either type, `?` marks an optional operand and
`...` repeats the one before. `T` is one of the listed types, the same in each place.

- **TFLM**: what TFLM's reference kernels accept. Results equal TFLM's.
- **microtwin only**: what runs here although TFLM refuses it. See [Beyond TFLM](beyond-tflm.md).
- **In place**: the output may take over the buffer of an input.

`microtwin check` applies the further limits on shapes, options and quantisation to your model.

| Operator | TFLM | microtwin only | In place |
|---|---|---|---|
"""


def assert_plain(value, seen):
    """Fail unless it is a number, a string, an array, or a frozen record or collection of such."""
    if id(value) in seen or isinstance(
        value, int | float | str | range | np.generic | np.dtype | None
    ):
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        assert value.dtype != object
        return
    if is_dataclass(value):
        assert value.__dataclass_params__.frozen, type(value)
        value = [getattr(value, field.name) for field in fields(value)]
    assert isinstance(value, tuple | list | dict), f"{value!r} is not plain data"
    for part in value.values() if isinstance(value, dict) else value:
        assert_plain(part, seen)


def test_every_operator_becomes_plain_data_that_numpy_can_execute():
    names = set()
    for case in all_cases():
        graph = Graph(load_model(case.build()[0]))
        for node in graph.all_nodes:
            if type(node.primitive) is not Primitive:
                assert_plain(node.primitive, {})
                assert EXECUTE[node.operator.opcode][FALLBACK](node)
                names.add(node.name)
    assert names == set(REGISTRY)


@needs_shared
def test_the_operators_marked_as_tflms_are_its_whole_list():
    listed = {entry["name"] for entry in shared_json("notes/tflm_operators.json")} - {"ethos-u"}
    assert len(listed) == 117
    assert {name for name, entry in REGISTRY.items() if entry.types} == listed


@cache
def generated_types():
    found = defaultdict(set)
    for case in all_cases():
        for subgraph in load_model(case.build()[0]).subgraphs:
            for op in subgraph.operators:
                sides = (
                    tuple(subgraph.tensors[i].type if i >= 0 else None for i in side)
                    for side in (op.inputs, op.outputs)
                )
                found[op.name].add(tuple(sides))
    return found


def test_every_row_of_types_has_a_generated_case():
    untested = [
        f"{name}: {row}"
        for name, entry in REGISTRY.items()
        for row in entry.types + entry.extra_types
        if not any(type_rules.matches(row, *types) for types in generated_types()[name])
    ]
    assert not untested, "\n".join(untested)


def cell(rows):
    """Rows that differ only in their first type are shown as one."""
    patterns = defaultdict(list)
    for row in rows:
        first = re.match(r"\w*", row)[0]
        patterns[re.sub(rf"\b{first}\b", "T", row) if first else row].append((first, row))
    lines = (
        f"`{pattern}` for {', '.join(dict(alike))}" if len(alike) > 1 else f"`{alike[0][1]}`"
        for pattern, alike in patterns.items()
    )
    return "<br>".join(lines).replace("|", "\\|")


def test_the_page_is_current():
    text = PAGE + "".join(
        f"| {name} | {cell(e.types)} | {cell(e.extra_types)} | {'yes' if e.inplace else ''} |\n"
        for name, e in sorted(REGISTRY.items())
    )
    page = ROOT / "docs" / "operators.md"
    if os.environ.get("MICROTWIN_RECORD"):
        page.write_text(text)
    assert page.read_text("utf-8") == text, "run `make docs`"
