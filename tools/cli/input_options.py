"""The arguments of every command that feeds files to a model."""

from collections.abc import Sequence
from typing import Annotated

import typer

from microtwin.schema import Array, Model, UsageError
from microtwin.tools.cli.options import Flag, flags_of
from microtwin.tools.cli.terminal import warn
from microtwin.tools.inputs import InputOptions, read_inputs
from microtwin.tools.inputs.options import DEFAULT_OPTIONS

InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT", help=".npy, .npz, .bin, CSV, C arrays, images, sound or folders."
    ),
]
RandomOption = Annotated[int | None, Flag("Add N runs on random inputs.", "N", min=1)]
SeedOption = Annotated[int, Flag("The seed of random inputs.", "S", min=0)]
LABELS = Flag("The names of the classes, one a line.", "FILE")
FEEDS = Flag(
    "Carry an output to the next run's input, as output_3=input_1. Repeatable.",
    "OUTPUT=INPUT",
    ("--feed",),
    repeats=True,
)
FeedOption = Annotated[list[str] | None, FEEDS]
DECODING = {
    "decode": Flag("Turn the output into detections, as its maker does."),
    "iou": Flag("Of a class's boxes that overlap by more, keep the best.", "RATIO"),
}
WORKERS = {
    "workers": Flag("How many threads.", "N"),
    "scheduler": Flag("Run on this Dask cluster.", "ADDRESS"),
}


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise UsageError(f"invalid numbers {text!r}", fix="Write them as 0.5 or 124,116") from None


_FLAGS = flags_of(
    InputOptions,
    InputOptions,
    values=Flag("Real values, the stored integers, or pixels of 0 to 255."),
    mean=Flag(
        "real = (value - mean) / std, for all or by channel.", "M[,M...]", parse=parse_numbers
    ),
    std=Flag("See --mean.", "S[,S...]", parse=parse_numbers),
    pixel_range=Flag(
        "The real values of black and white, as 0,1.", "BLACK,WHITE", parse=parse_numbers
    ),
    resize=Flag("How to fit an image or clip of another size."),
    filter=Flag("For --resize; bilinear is tf.image.resize."),
    color=Flag("The channels that the model takes."),
    background=Flag("The colour behind transparent pixels.", "COLOR"),
    sample_rate=Flag(
        "The model's rate; sound is resampled to it.", "HZ", parse=lambda r: r if r % 1 else int(r)
    ),
    header=Flag("Whether a table's first row is a header.", names=("--header/--no-header",)),
    columns=Flag(
        "A table's inputs, by header or from 0.",
        "A,B,FIRST:LAST",
        parse=lambda text: tuple(map(str.strip, text.split(","))),
    ),
)
InputFlags = Annotated[InputOptions, _FLAGS]


def read_runs(
    paths: Sequence[str], model: Model, options: InputOptions = DEFAULT_OPTIONS
) -> list[list[Array]]:
    tensors = [model.main.tensors[index] for index in model.main.inputs]
    return read_inputs(paths, tensors, options, note=note, warn=warn, model=model)


def note(text: str) -> None:
    warn(text, "note")
