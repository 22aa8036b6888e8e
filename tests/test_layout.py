"""The shape of the source tree."""

import ast
import importlib
import pkgutil
from importlib import import_module

import pytest

import microtwin.tools
from support.shared import ROOT

FOLDERS = ["schema", "static_alloc", "interpreter", "tools"]
PEERS = {"tflite_micro", "ai_edge_litert", "tensorflow", "tflite_runtime", "onert"}
PUBLIC = [
    *(f"microtwin.{folder}" for folder in FOLDERS[:3]),
    "microtwin.interpreter.litert",
    "microtwin.interpreter.tflm",
    *(
        module.name
        for module in pkgutil.iter_modules(microtwin.tools.__path__, "microtwin.tools.")
        if module.ispkg
    ),
]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    found = list(imports(folder))
    assert found
    for path, name in found:
        top, _, rest = name.partition(".")
        assert top not in PEERS, f"{path} imports a peer"
        assert top != "microtwin" or rest.partition(".")[0] in allowed, f"{path} imports {name}"
        assert top != "flatbuffers" or folder == "schema", f"{path} touches a flatbuffer"


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_explicit(name):
    module = importlib.import_module(name)
    assert module.__all__
    assert all(hasattr(module, public) for public in module.__all__)


def test_the_public_names_are_the_listed_ones():
    """A name may be added to the list, but none that was released may leave it."""
    files = (
        file for file in ROOT.glob("[sit]*/**/*.py") if file.relative_to(ROOT).parts[0] != "tests"
    )
    paths = (
        file.relative_to(ROOT).with_suffix("") for file in files if "__all__" in file.read_text()
    )
    modules = sorted(
        ".".join(("microtwin", *path.parts)).removesuffix(".__init__") for path in paths
    )
    found = [f"{name}: {' '.join(sorted(import_module(name).__all__))}" for name in modules]
    assert found == (ROOT / "tests" / "public_names.txt").read_text().splitlines()
