"""docs/api.md, made from the public names' signatures and docstrings."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from support.shared import ROOT

HEAD = """# Python reference

Every public name, under the module to import it from. `make docs` writes this page from the
docstrings. A command's function returns a record with the fields of its `--json`.
"""


def _documented(body):
    """{name: (its statement, the string after it)} for the assignments of a module or a class."""
    for statement, after in pairwise([*body, None]):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = getattr(statement, "target", None) or statement.targets[0]
            text = (
                after.value.value if isinstance(getattr(after, "value", None), ast.Constant) else ""
            )
            is_docstring = isinstance(after, ast.Expr) and isinstance(text, str)
            yield ast.unparse(target), (statement, inspect.cleandoc(text) if is_docstring else "")


def _tree(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _call(name, definition):
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(definition.args))
    returns = ast.unparse(definition.returns) if definition.returns else "None"
    return f"{name}({arguments})" + ("" if returns == "None" else f" -> {returns}")


def _block(signature):
    return f"```py\n{textwrap.fill(signature, 96, subsequent_indent='    ')}\n```"


def _row(member, text):
    return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in (member, text)) + " |"


def _members(cls):
    tree = _tree(cls)
    for name, (statement, text) in _documented(tree.body):
        if issubclass(cls, enum.Enum):
            yield _row(f"`{name}`", text)
        elif not name.startswith("_") and isinstance(statement, ast.AnnAssign):
            yield _row(f"`{name}: {ast.unparse(statement.annotation)}`", text)
    for method in tree.body:
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
            is_property = any("property" in ast.unparse(d) for d in method.decorator_list)
            form = f"{method.name}: {ast.unparse(method.returns)}" if is_property else None
            yield _row(f"`{form or _call(method.name, method)}`", ast.get_docstring(method) or "")


def _class(name, cls):
    tree = _tree(cls)
    for method in tree.body:
        if getattr(method, "name", "") == "__init__" and not dataclasses.is_dataclass(cls):
            yield _block(_call(name, method))
    yield ast.get_docstring(tree) or ""
    rows = list(_members(cls))
    if len(rows) > 100:
        yield ", ".join(row.strip("| ") for row in rows)
    elif rows:
        yield "\n".join(["| Member | Meaning |", "|---|---|", *rows])


def _alias(name, module):
    """Follow the imports to the assignment."""
    tree = ast.parse(inspect.getsource(module))
    if found := dict(_documented(tree.body)).get(name):
        return _block(ast.unparse(found[0])), found[1]
    if (stub := Path(module.__file__).with_suffix(".pyi")).exists():
        tree = ast.parse(stub.read_bytes())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    source = next(node for node in imports if name in (alias.name for alias in node.names))
    return _alias(name, import_module("." * source.level + source.module, module.__name__))


def describe(name, module):
    value = getattr(module, name)
    if inspect.isclass(value):
        return list(_class(name, value))
    if inspect.isfunction(value):
        return [_block(_call(name, _tree(value))), inspect.getdoc(value) or ""]
    return list(_alias(name, module))


def _modules():
    lines = (ROOT / "tests" / "public_names.txt").read_text().splitlines()
    return [import_module(line.partition(":")[0]) for line in lines]


def undocumented():
    def has_prose(parts):
        return any(part and not part.startswith(("```", "| Member")) for part in parts)

    return [
        n for module in _modules() for n in module.__all__ if not has_prose(describe(n, module))
    ]


def api_page():
    parts, homes = [HEAD.strip()], {}
    for module in _modules():
        parts += [f"## `{module.__name__}`", module.__doc__.strip()]
        again = []
        for name in module.__all__:
            if homes.setdefault((name, id(getattr(module, name))), module) is module:
                parts += [f"### `{name}`", *describe(name, module)]
            else:
                again.append(f"`{name}`")
        if again:
            parts.append(f"It also has these, described above: {', '.join(again)}.")
    return "\n\n".join(filter(None, parts)) + "\n"
