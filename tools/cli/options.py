"""Declaring flags, alone or as a group that becomes one value, and those that commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer

from microtwin.schema import Limits, UsageError
from microtwin.tools.common.setup import Setup

_PLAIN_TYPES = bool, int, float, bool | None, int | None, float | None


class Flag(NamedTuple):
    """How a parameter appears on the command line. By default, `max_ms` is --max-ms."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()
    min: int | None = None
    parse: Callable[[Any], object] = lambda value: value
    repeats: bool = False
    """This and `parse` are for `flags_of`, where the keyword's type is not that of the flag."""

    def option(self, name: str, kind: Any, default: object) -> inspect.Parameter:
        """Return the parameter from which Typer makes this flag."""
        names = self.names or [f"--{name.replace('_', '-')}"]
        option = typer.Option(*names, metavar=self.metavar, min=self.min, help=self.help)
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, option],
        )


class Flags(NamedTuple):
    """Marks a command's parameter whose value `build` makes from several flags."""

    options: list[inspect.Parameter]
    build: Callable[[dict[str, Any]], object]


def flags_of(
    function: Callable[..., object], into: Callable[..., object] = dict, /, **flags: Flag
) -> Flags:
    """Return a group of flags that have the types and defaults of the function's keywords.

    What is not a number, a switch or a choice is given as text. `into` gathers the values.
    """

    def build(arguments: dict[str, Any]) -> object:
        values = {name: arguments.pop(name) for name in flags}
        return into(**{name: flags[name].parse(v) for name, v in values.items() if v is not None})

    keywords, options = inspect.signature(function, eval_str=True).parameters, []
    for name, flag in flags.items():
        kind, default = keywords[name].annotation, keywords[name].default
        is_choice = any(get_origin(each) is Literal for each in (kind, *get_args(kind)))
        if kind not in _PLAIN_TYPES and not is_choice:
            kind, default = list[str] | None if flag.repeats else str | None, None
        options.append(flag.option(name, kind, default))
    return Flags(options, build)


def with_flags(command: Callable[..., bool | None]) -> Callable[..., None]:
    """Return the command as Typer takes it. It exits 1 if the command returns False."""
    parameters, groups = [], {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        mark = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(mark, Flags):  # Typer has no groups of its own.
            groups[name] = mark
            parameters += mark.options
        elif isinstance(mark, Flag):
            parameters.append(mark.option(name, parameter.annotation.__origin__, parameter.default))
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        built = {name: group.build(arguments) for name, group in groups.items()}
        if command(**arguments, **built) is False:
            raise typer.Exit(1)

    vars(gathered)["__signature__"] = inspect.Signature(parameters)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def parse_targets(choices: Sequence[str]) -> dict[str, str]:
    pairs = (choice.rpartition("=") for choice in choices)
    return {operator or "*": target for operator, _, target in pairs}


def _parse_limits(settings: Sequence[str]) -> Limits:
    names, values = [field.name for field in fields(Limits)], {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in names or not value.isdecimal():
            fix = f"Write NAME=N for one of: {', '.join(names)}"
            raise UsageError(f"invalid limit {setting!r}", fix=fix)
        values[name] = int(value)
    return Limits(**values)


def _one_device(names: Sequence[str]) -> str:
    first, *others = dict.fromkeys(names)
    if others:
        message = f"--device is given more than once: {', '.join([first, *others])}"
        raise UsageError(message, fix="Run this command once for each device")
    return first


OUTPUT = "--output", "-o"
ALLOCATOR = Flag("One arena, or a heap.")
INPLACE = Flag("Let outputs overwrite dying inputs.")
MHZ = Flag("The clock, if not the chip's highest.", "MHZ")
OPERATORS = Flag(
    "All that the firmware registers: a list of names, or C++ with the Add calls.", "FILE"
)
TARGET = Flag(
    "fallback, native or a plugin's target. Repeatable.",
    "[OPERATOR=]NAME",
    parse=parse_targets,
    repeats=True,
)
_DEVICE = Flag(
    "A name from `microtwin devices`, such as esp32-s3 or esp32-s3@1.3.3+1.1.2; "
    "an ESP-IDF project's dependencies.lock; or a .toml profile.",
    "NAME_OR_FILE",
    parse=_one_device,
    repeats=True,
)
_ARITHMETIC = Flag("tflm, tflm-2026-08 or single-rounding. By default the device's.")
_PLUGINS = Flag(
    "Python code that registers kernels. Repeatable.", "FILE_OR_MODULE", ("--plugin",), repeats=True
)
_LIMITS = Flag(
    "Change a limit, such as iterations=1000.",
    "NAME=N",
    ("--limit",),
    parse=_parse_limits,
    repeats=True,
)


def _setup(**flags: Flag) -> Flags:
    return flags_of(Setup.of, Setup.of, **flags, plugins=_PLUGINS, limits=_LIMITS)


RunSetup = Annotated[Setup, _setup(device=_DEVICE, target=TARGET, arithmetic=_ARITHMETIC)]
"""For a command that runs a model as a device would."""
DeviceSetup = Annotated[Setup, _setup(device=_DEVICE)]
"""For a command that judges a model for a device without running it."""
FirmwareSetup = Annotated[Setup, _setup(device=_DEVICE, operators=OPERATORS)]
"""For a command that keeps a model within the operators of a firmware."""
JudgeSetup = Annotated[Setup, _setup()]
"""For `check`, which takes several devices."""
HostSetup = Annotated[Setup, _setup(target=TARGET, arithmetic=_ARITHMETIC)]
"""For a command that runs a model on this computer alone."""
ModelSetup = Annotated[Setup, _setup(target=TARGET)]
"""For a command that only reads a model."""

ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A .tflite or .circle file, a C array or an nnpackage."),
]
ModelsArgument = Annotated[list[str], typer.Argument(metavar="MODEL", help="One or several.")]
NewModelOption = Annotated[Path, Flag("Where to write the new model.", names=OUTPUT)]
JsonOption = Annotated[bool, Flag("Print JSON.")]
