"""The shape of the source tree."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from itertools import takewhile

import pytest

import microtwin
from support.digits import INT8
from support.shared import ROOT

FOLDERS = ["schema", "static_alloc", "interpreter", "devices", "passes", "codegen", "tools"]
PEERS = {"tflite_micro", "ai_edge_litert", "tensorflow", "tflite_runtime", "onert", "sklearn"}
FLATBUFFERS = {"flatbuffers", "tflite", "circle_schema"}
MODULES = {
    ".".join(("microtwin", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(module):
    """The modules that it imports anywhere: at the top, in a function, or only for types."""
    if (stub := MODULES[module].with_suffix(".pyi")).exists():
        lazy = (node for node in ast.parse(stub.read_bytes()).body if getattr(node, "level", 0))
        yield from (f"{module}.{node.module}" for node in lazy)
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in MODULES else node.module


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    found = [(m, name) for m in MODULES if m.split(".")[1] == folder for name in IMPORTS[m]]
    assert found
    for module, name in found:
        top, *rest = name.split(".")
        assert top not in PEERS, f"{module} imports a peer"
        assert top != "microtwin" or not rest or rest[0] in allowed, f"{module} imports {name}"
        assert top not in FLATBUFFERS or folder == "schema", f"{module} touches a flatbuffer"


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_a_folder_reaches_another_only_through_an_init(folder):
    foreign = {
        (module, name)
        for module in MODULES
        for name in IMPORTS[module] & MODULES.keys()
        if module.split(".")[1] == folder != name.split(".")[1]
    }
    assert foreign
    assert {(module, name) for module, name in foreign if MODULES[name].stem != "__init__"} == set()


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_no_subpackages_import_each_other():
    """An import counts for the two sibling packages or modules at which the paths part."""
    siblings = defaultdict(set)
    for module, names in IMPORTS.items():
        for name in names & MODULES.keys():
            ours, theirs = module.split("."), name.split(".")
            depth = 1 + len([*takewhile(bool, map(str.__eq__, ours, theirs))])
            if depth <= min(len(ours), len(theirs)):
                siblings[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    assert "microtwin.tools.io" in siblings["microtwin.tools.common"]
    graphlib.TopologicalSorter(siblings).prepare()


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    # The drop-in classes must have the name of those that they replace.
    homes["Interpreter"] = [m for m in homes["Interpreter"] if not m.endswith(("tflm", "litert"))]
    assert {name: modules for name, modules in homes.items() if modules[1:]} == {}


def test_the_public_names_are_the_listed_ones():
    """A name may be added to the list, but none that was released may leave it."""
    modules = ["microtwin", *sorted(m for m in MODULES if "__all__" in MODULES[m].read_text())]
    found = [f"{name}: {' '.join(sorted(import_module(name).__all__))}" for name in modules]
    assert found == (ROOT / "tests" / "public_names.txt").read_text().splitlines()
    for module in map(import_module, modules):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_front_door_loads_nothing_until_it_is_used():
    program = "import sys, microtwin; print('numpy' in sys.modules, microtwin.__version__)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["False", microtwin.__version__]


def test_a_plain_run_loads_no_rewrite_and_no_vendors_library():
    program = "import sys; from microtwin import run_model; run_model(sys.argv[1], random=1)\n"
    command = [sys.executable, "-c", program + "print(*sys.modules)", INT8]
    loaded = set(subprocess.check_output(command, text=True).split())
    unused = "schema.writer", "passes.planning.planner", "devices.cmsis_nn", "devices.esp_nn"
    names = {f"microtwin.{name}" for name in unused}
    assert names <= MODULES.keys() and not names & loaded and "microtwin.schema.reader" in loaded
