"""The arguments of every command that feeds files to a model."""

from collections.abc import Sequence
from typing import Annotated

import typer

from microtwin.schema import Array, Model, UsageError
from microtwin.tools.cli.options import Flags
from microtwin.tools.cli.terminal import warn
from microtwin.tools.inputs import InputOptions, read_inputs
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, Color, Filter, Meaning, Resize

InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT", help=".npy, .npz, .bin, CSV, C arrays, pictures or clips."),
]
RandomOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Add N runs on random inputs.")
]
SeedOption = Annotated[int, typer.Option(metavar="S", min=0, help="The seed of random inputs.")]
LabelsOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="The names of the classes, one a line.")
]


def _input_options(
    *,
    values: Annotated[
        Meaning, typer.Option(help="Real values, the stored integers, or shades of 0 to 255.")
    ] = "auto",
    mean: Annotated[
        str | None,
        typer.Option(
            metavar="M[,M...]", help="real = (value - mean) / std, for all or by channel."
        ),
    ] = None,
    std: Annotated[str | None, typer.Option(metavar="S[,S...]", help="See --mean.")] = None,
    resize: Annotated[
        Resize, typer.Option(help="How to fit a picture or clip of another size.")
    ] = "none",
    filter: Annotated[
        Filter, typer.Option(help="For --resize; bilinear is tf.image.resize.")
    ] = "antialias",
    color: Annotated[Color, typer.Option(help="The channels that the model takes.")] = "auto",
    background: Annotated[
        str | None, typer.Option(metavar="COLOR", help="The colour behind transparent pixels.")
    ] = None,
    sample_rate: Annotated[
        int | None, typer.Option(metavar="HZ", help="The model's rate; clips are resampled to it.")
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option("--header/--no-header", help="Whether a table's first row is a heading."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B,FIRST:LAST", help="A table's inputs, by heading or from 0."),
    ] = None,
) -> InputOptions:
    return InputOptions(
        values=values,
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
        resize=resize,
        color=color,
        background=background,
        sample_rate=sample_rate,
        filter=filter,
        header=header,
        columns=tuple(map(str.strip, columns.split(","))) if columns else (),
    )


def _numbers(flag: str, text: str | None) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(",")) if text else ()
    except ValueError:
        raise UsageError(f"{flag} is {text!r}, not numbers such as 127.5 or 124,116,104") from None


InputFlags = Annotated[InputOptions, Flags(_input_options)]


def read_runs(
    paths: Sequence[str], model: Model, options: InputOptions = DEFAULT_OPTIONS
) -> list[list[Array]]:
    tensors = [model.main.tensors[index] for index in model.main.inputs]
    return read_inputs(paths, tensors, options, note=note, warn=warn, model=model)


def note(text: str) -> None:
    warn(text, "note")
