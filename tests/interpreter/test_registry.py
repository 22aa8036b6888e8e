"""The registry is complete, tested and documented. `make docs` writes docs/operators.md."""

import ast
import inspect
import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from microtwin.interpreter import Node
from microtwin.interpreter.core import type_rules
from microtwin.interpreter.core.registry import CONFIGURE, EXECUTE, FALLBACK
from microtwin.interpreter.extensions.custom import CUSTOM_OPS, is_shipped, registration
from microtwin.schema import Op, load_model
from support.generated import all_cases
from support.shared import ROOT, needs_shared, shared_json

REGISTRY = {Op(opcode).name: entry for opcode, entry in CONFIGURE.items()} | {
    name: registration(kernel) for name, kernel in CUSTOM_OPS.items() if is_shipped(kernel)
}

PAGE = """\
# Operators

`make docs` generates this page from the registry.

A row of types reads `inputs -> outputs`. `a|b` is either type, `?` marks an optional operand and
`...` repeats the one before. `T` is one of the listed types, the same in each place.

- **TFLM**: what TFLM's reference kernels accept. Results equal the pinned wheel's.
- **microtwin only**: what runs here although TFLM refuses it. See [Beyond TFLM](beyond-tflm.md).
- **In place**: the output may take over the buffer of an input.

`microtwin check` applies the further limits on shapes, options and quantisation to your model.

| Operator | TFLM | microtwin only | In place |
|---|---|---|---|
"""


def test_every_configured_operator_has_a_fallback():
    assert {code for code in EXECUTE if FALLBACK in EXECUTE[code]} == {*CONFIGURE, Op.CUSTOM}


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
    assert page.read_text() == text, "run `make docs`"


def test_every_objection_of_a_builtin_kernel_has_an_id():
    calls = [
        (path.name, call)
        for path in Path(inspect.getfile(Node)).parents[1].rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call)
        and getattr(call.func, "attr", "") in ("tflm_refuses", "tflm_misbehaves")
    ]
    assert len(calls) > 50
    assert not [
        (name, c.lineno) for name, c in calls if "defect" not in {k.arg for k in c.keywords}
    ]
