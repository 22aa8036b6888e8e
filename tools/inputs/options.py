"""What a user can say about how files become tensors."""

from dataclasses import dataclass
from math import inf, isfinite
from typing import Any, Literal, get_args

from microtwin.schema import UsageError

Meaning = Literal["auto", "real", "quantized", "pixels"]
Resize = Literal["none", "stretch", "crop", "letterbox"]
Filter = Literal["antialias", "bilinear", "nearest", "bicubic"]
Color = Literal["auto", "gray", "rgb", "bgr"]

USUAL_SAMPLE_RATE = 16_000
"""A model does not record its rate, and nearly all on microcontrollers have this one."""


def require_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        fix = f"Use one of: {', '.join(get_args(choices))}"
        raise UsageError(f"invalid {name} {value!r}", fix=fix)


@dataclass(frozen=True, slots=True, kw_only=True)
class InputOptions:
    """How files become tensors. Each field is a flag of the commands that take inputs."""

    values: Meaning = "auto"
    """Whether a file holds real values, the integers that the tensor stores, or pixels."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """real = (value - mean) / std, with one number or one for each channel or column."""
    resize: Resize = "none"
    color: Color = "auto"
    background: str | None = None
    """The colour behind transparent pixels."""
    sample_rate: float | None = None
    """The model's rate in hertz. Sound is resampled to it."""
    filter: Filter = "antialias"
    """How `resize` computes an image's new pixels."""
    header: bool | None = None
    """Whether a table's first row is a header, where it could be a sample."""
    columns: tuple[str | int, ...] = ()
    """A table's columns to take, in order: headers, numbers from 0, or "FIRST:LAST"."""
    pixel_range: tuple[float, ...] = ()
    """The real values of black and white. It applies to images and pixels alone."""

    def __post_init__(self) -> None:
        kinds = {"values": Meaning, "resize": Resize, "color": Color, "filter": Filter}
        for name, choices in kinds.items():
            require_choice(name, getattr(self, name), choices)
        if isinstance(self.columns, str):
            raise UsageError(f"invalid columns {self.columns!r}", fix='Give a tuple, as ("x", "y")')
        if not all(map(isfinite, (*self.mean, *self.std))) or 0 in self.std:
            raise UsageError("mean and std must be finite, and std must not be 0")
        ends = self.pixel_range
        if ends and (self.scales or len(ends) != 2 or not 0 < abs(ends[1] - ends[0]) < inf):
            fix = "Give the values of black and white, as 0,1, without --mean and --std"
            raise UsageError(f"invalid pixel range {ends}", fix=fix)
        if self.scales and self.values == "quantized":
            raise UsageError("mean and std apply to real values, not to quantized ones")
        if self.sample_rate is not None and not 0 < self.sample_rate <= 1_000_000:
            raise UsageError(f"invalid sample rate {self.sample_rate}", fix="Give up to 1,000,000")

    @property
    def scales(self) -> bool:
        return bool(self.mean or self.std)


DEFAULT_OPTIONS = InputOptions()
