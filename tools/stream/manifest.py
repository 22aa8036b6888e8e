"""microWakeWord's JSON manifest, which names a model and ESPHome's settings for it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from microtwin.schema import InputError, Location, ModelSource
from microtwin.tools.io.files import read_json

_FRAMES_IGNORED = 100
"""By ESPHome, after a detection."""
_FIRST_VERSION_STEP_MS = 20

ESPHOME_FEATURES = (
    "ESPHome computes its features with TFLM's microfrontend library and not with a front end "
    "model, so its scores can differ from these"
)


@dataclass(frozen=True, slots=True)
class Manifest:
    """The defaults are those for a model without one."""

    model: ModelSource
    wake_word: str | None = None
    hop: str | None = None
    smooth: int = 1
    threshold: float = 0.5
    refractory: str = "1s"


def read_manifest(path: ModelSource) -> Manifest | None:
    """None for anything but a .json file."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".json":
        return None
    where = Location(str(path))
    top = read_json(path)

    def field(table: Any, kind: Any, *names: str, default: Any = None) -> Any:
        found = (table[name] for name in names if isinstance(table, dict) and name in table)
        value = next(found, default)
        if not isinstance(value, kind):
            message = f"is no microWakeWord manifest: {names[0]!r} is missing or of a wrong type"
            raise InputError(message, where)
        return value

    micro, location = field(top, dict, "micro"), field(top, str, "model")
    first_version = field(top, int, "version") == 1
    step = field(micro, int, "feature_step_size", default=first_version and _FIRST_VERSION_STEP_MS)
    model = Path(path).parent / (location.rpartition("/")[2] if "://" in location else location)
    if not model.is_file():
        fix = f"Nothing is downloaded: put it at {model}"
        raise InputError(f"names the model {location!r}, which is not there", where, fix)
    if step <= 0:
        raise InputError("needs a feature_step_size above 0", where)
    return Manifest(
        model,
        wake_word=field(top, str, "wake_word"),
        hop=f"{step}ms",
        smooth=field(micro, int, "sliding_window_size", "sliding_window_average_size"),
        threshold=field(micro, float | int, "probability_cutoff"),
        refractory=f"{step * _FRAMES_IGNORED}ms",
    )
