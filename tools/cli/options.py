"""The flags that several commands share, and the groups that turn them into one record."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer

from microtwin.schema import Limits, UsageError
from microtwin.tools.common.setup import Setup


@dataclass(frozen=True, slots=True)
class Flags:
    """Marks a command's parameter whose value `build` makes from its own keywords, as flags."""

    build: Callable[..., object]
    without: tuple[str, ...] = ()


class Flag(NamedTuple):
    """How a function's keyword appears on the command line."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()
    parse: Callable[[Any], object] = lambda value: value
    repeats: bool = False


def flags_of(
    function: Callable[..., object], into: Callable[..., object] = dict, /, **flags: Flag
) -> Flags:
    """Return a group of flags that have the types and defaults of the function's keywords.

    What is not a number, a switch or a choice is given as text. `into` gathers the values.
    """

    def build(**values: Any) -> object:
        return into(**{name: flags[name].parse(v) for name, v in values.items() if v is not None})

    keywords, parameters = inspect.signature(function, eval_str=True).parameters, []
    plain = bool, int, float, bool | None, int | None, float | None
    for name, flag in flags.items():
        kind, default = keywords[name].annotation, keywords[name].default
        if kind not in plain and not any(get_origin(k) is Literal for k in (kind, *get_args(kind))):
            kind, default = list[str] | None if flag.repeats else str | None, None
        names = flag.names or [f"--{name.replace('_', '-')}"]
        option = Annotated[kind, typer.Option(*names, metavar=flag.metavar, help=flag.help)]  # type: ignore[valid-type]
        parameters.append(keywords[name].replace(annotation=option, default=default))
    vars(build)["__signature__"] = inspect.Signature(parameters)
    return Flags(build)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is marked with `Flags` by its flags: Typer has no such groups."""
    parameters, groups = [], {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        group = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(group, Flags):
            flags = inspect.signature(group.build).parameters
            names = [name for name in flags if name not in group.without]
            groups[parameter.name] = group.build, names
            parameters += [flags[name] for name in names]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        built = {
            parameter: build(**{name: arguments.pop(name) for name in names})
            for parameter, (build, names) in groups.items()
        }
        command(**arguments, **built)

    vars(gathered)["__signature__"] = inspect.Signature(parameters)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A .tflite or .circle file, a C array or an nnpackage."),
]
ModelsArgument = Annotated[list[str], typer.Argument(metavar="MODEL", help="One or several.")]
NewModelOption = Annotated[
    Path, typer.Option("--output", "-o", help="Where to write the new model.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AllocatorOption = Annotated[
    Literal["static", "dynamic"], typer.Option(help="One arena, or a heap.")
]
InplaceOption = Annotated[
    bool, typer.Option("--inplace", help="Let outputs overwrite dying inputs.")
]
TargetOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[OPERATOR=]NAME", help="fallback, native or a plugin's target. Repeatable."
    ),
]
FeedOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OUTPUT=INPUT",
        help="Carry an output to the next run's input, as output_3=input_1. Repeatable.",
    ),
]
MhzOption = Annotated[
    float | None, typer.Option("--mhz", metavar="MHZ", help="The clock, if not the chip's highest.")
]
OperatorsOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="All that the firmware registers: a list of names, or C++ with the Add calls.",
    ),
]


def parse_targets(choices: Sequence[str] | None) -> dict[str, str]:
    pairs = (choice.rpartition("=") for choice in choices or ())
    return {operator or "*": target for operator, _, target in pairs}


def parse_limits(settings: Sequence[str] | None) -> Limits:
    names, values = [field.name for field in fields(Limits)], {}
    for setting in settings or ():
        name, _, value = setting.partition("=")
        if name not in names or not value.isdecimal():
            raise UsageError(
                f"invalid limit {setting!r}", fix=f"Write NAME=N for one of: {', '.join(names)}"
            )
        values[name] = int(value)
    return Limits(**values)


def _setup(
    *,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME_OR_FILE",
            help="A name from `microtwin devices`, such as esp32-s3 or esp32-s3@1.3.3+1.1.2; "
            "an ESP-IDF project's dependencies.lock; or a .toml profile.",
        ),
    ] = None,
    target: TargetOption = None,
    arithmetic: Annotated[
        str | None,
        typer.Option(help="tflm, tflm-2026-08 or single-rounding. By default the device's."),
    ] = None,
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_MODULE", help="Python code that registers kernels. Repeatable."
        ),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Change a limit, such as iterations=1000."),
    ] = None,
    operators: OperatorsOption = None,
) -> Setup:
    names = list(dict.fromkeys(device or ()))
    if len(names) > 1:
        message = f"--device is given more than once: {', '.join(names)}"
        raise UsageError(message, fix="Run this command once for each device")
    name = names[0] if names else None
    return Setup.of(
        name, arithmetic, parse_targets(target), plugin or (), parse_limits(limit), operators
    )


RunSetup = Annotated[Setup, Flags(_setup, without=("operators",))]
"""For a command that runs a model as a device would."""
DeviceSetup = Annotated[Setup, Flags(_setup, without=("target", "arithmetic", "operators"))]
"""For a command that judges a model for a device without running it."""
FirmwareSetup = Annotated[Setup, Flags(_setup, without=("target", "arithmetic"))]
"""For a command that keeps a model within the operators of a firmware."""
JudgeSetup = Annotated[
    Setup, Flags(_setup, without=("device", "target", "arithmetic", "operators"))
]
"""For `check`, which takes several devices."""
HostSetup = Annotated[Setup, Flags(_setup, without=("device", "operators"))]
"""For a command that runs a model on this computer alone."""
ModelSetup = Annotated[Setup, Flags(_setup, without=("device", "arithmetic", "operators"))]
"""For a command that only reads a model."""
