"""The arguments that several commands share, and opening a model with them."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Literal

import typer

from microtwin.interpreter import load_plugin
from microtwin.schema import Limits, Model, UsageError, load_model

ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A .tflite or .circle file, a C array or an nnpackage."),
]
ModelsArgument = Annotated[list[str], typer.Argument(metavar="MODEL", help="One or several.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AllocatorOption = Annotated[
    Literal["static", "dynamic"], typer.Option(help="One arena, or a heap.")
]
InplaceOption = Annotated[
    bool, typer.Option("--inplace", help="Let outputs overwrite dying inputs.")
]
ArithmeticOption = Annotated[str, typer.Option(help="tflm, tflm-2026-08 or single-rounding.")]
DeviceArithmeticOption = Annotated[
    str | None, typer.Option(help="tflm, tflm-2026-08 or single-rounding. By default the device's.")
]
TargetOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[OPERATOR=]NAME", help="fallback, native or a plugin's target. Repeatable."
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME_OR_FILE",
        help="A name from `microtwin devices`, such as esp32-s3 or esp32-s3@1.3.3+1.1.2; "
        "an ESP-IDF project's dependencies.lock; or a .toml profile.",
    ),
]
FeedOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OUTPUT=INPUT",
        help="Carry an output to the next run's input, as output_3=input_1. Repeatable.",
    ),
]
WorkersOption = Annotated[int, typer.Option(metavar="N", min=1, help="How many threads.")]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
]
MhzOption = Annotated[
    float | None, typer.Option("--mhz", metavar="MHZ", help="The clock, if not the chip's highest.")
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE_OR_MODULE", help="Python code that registers kernels. Repeatable."),
]
LimitOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=N", help="Change a limit, such as iterations=1000."),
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
                f"bad limit {setting!r}", fix=f"Write NAME=N for one of: {', '.join(names)}"
            )
        values[name] = int(value)
    return Limits(**values)


def open_model(
    path: str, plugins: Sequence[str] | None = None, limits: Sequence[str] | None = None
) -> Model:
    """Load the plugins that were asked for, then the model."""
    for plugin in plugins or ():
        load_plugin(plugin)
    return load_model(path, limits=parse_limits(limits))
