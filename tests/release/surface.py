"""The public surface as lines of text. A later release may add lines, and may lose none.

`PYTHONPATH=tests python -m release.surface > tests/release/COMMIT/surface.txt` pins a release.
"""

import contextlib
import dataclasses
import enum
import inspect
import shlex
import shutil
import tempfile
from importlib import import_module
from typing import get_args

import typer

from microtwin.interpreter import Cause
from microtwin.tools.cli.app import COMMANDS
from support.cli import microtwin
from support.digits import DIGITS
from support.shared import ROOT

# Between them they fill every list and optional record that a report has.
REPORTS = """
run digits_int8.tflite seven.png --labels labels.txt
run digits_int8.tflite --random 2 -o out.npz
inspect digits_int8.tflite
profile digits_int8.tflite --runs 1
check digits_float.tflite --ram 1K --flash 1K --device cortex-m4-cmsis-nn
check moving_average.tflite
memory digits_int8.tflite
memory digits_int8.tflite digits_float.tflite
memory digits_float.tflite --baseline baseline.json
optimize digits_int8.tflite --overlap --keep-inputs --time-limit 0 -o small.tflite
golden record digits_int8.tflite test_set.npz --layers -o golden.npz
golden check digits_int8.tflite golden.npz --arithmetic single-rounding
golden check small.tflite golden.npz --max-arena-growth 0
diff digits_float.tflite digits_int8.tflite --random 2 --min-snr 30
diff digits_int8.tflite --other-arithmetic single-rounding test_set.npz
eval digits_int8.tflite test_set.npz --labels labels.txt --against digits_float.tflite
export digits_int8.tflite -o firmware
"""


def _parameters(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return
    if any(parameter.name.startswith("_") for parameter in parameters):
        return  # Only we make these.
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    named = [parameter for parameter in parameters if parameter.kind not in variadic]
    if parameters:
        yield f"{name} requires: {' '.join(p.name for p in named if p.default is p.empty)}".strip()
    for position, parameter in enumerate(parameters):
        if parameter.kind in variadic:
            yield f"{name} takes any {parameter.kind.description}"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {position}"
        default = (
            str(parameter.default) if isinstance(parameter.default, str) else parameter.default
        )
        literal = isinstance(default, str | int | float | None)
        yield f"{name} takes {parameter.name}" + (f"={default!r}" if literal else "")


def _members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("microtwin")]
    bases = (base for base in cls.__mro__[1:] if issubclass(base, BaseException))
    yield from (f"{name} is a {base.__name__}" for base in bases)
    yield from _parameters(name, cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(cls, member, None)):
                yield from _parameters(f"{name}.{member}", value)


def python_surface():
    for line in (ROOT / "tests" / "public_names.txt").read_text().splitlines():
        module = import_module(line.partition(":")[0])
        for public in module.__all__:
            name, value = f"{module.__name__}.{public}", getattr(module, public)
            yield name
            if inspect.isclass(value):
                yield from _members(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, value)


def _flags(name, command):
    yield name
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", subcommand)
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-"):
                yield f"{name} {flag}" + ("" if parameter.is_flag else " VALUE")
                choices = get_args(parameter.type_descriptor.annotation)
                yield from (f"{name} {flag} {word}" for word in choices if isinstance(word, str))


def command_surface():
    app = typer.Typer(add_completion=False)
    for name in COMMANDS:
        app.add_typer(import_module(f"microtwin.tools.cli.{name}").app)
    return _flags("microtwin", typer.main.get_command(app))


def _keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(f"{path}[]", inner)


def json_surface():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(DIGITS, folder, dirs_exist_ok=True)
        shutil.copy(ROOT / "examples" / "extending" / "moving_average.tflite", folder)
        shutil.copy(ROOT / "tests" / "release" / "c9fbbdc" / "baseline.json", folder)
        for line in REPORTS.strip().splitlines():
            words = shlex.split(line)
            result = microtwin(*words, "--json")
            assert result.status in (0, 1), f"{line}: {result.err}"
            command = " ".join(words[: 1 + (words[0] == "golden")])
            yield from _keys(f"JSON of {command}: ", result.json)


def surface():
    causes = (f"cause {cause}" for cause in Cause)
    return {*python_surface(), *command_surface(), *json_surface(), *causes}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
