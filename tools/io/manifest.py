"""microWakeWord's JSON manifest, which names a model and ESPHome's settings for it."""

from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from microtwin.tools.io.records import read_record
from microtwin.tools.io.sources import InputFile


class WakeWordSettings(BaseModel):
    probability_cutoff: float
    sliding_window_size: int = Field(
        validation_alias=AliasChoices("sliding_window_size", "sliding_window_average_size")
    )
    feature_step_size: int = Field(20, gt=0)
    """The milliseconds between frames. Version 1 states neither this nor the arena."""
    tensor_arena_size: int | None = None


class Manifest(BaseModel):
    wake_word: str
    model: str
    """The model's path. The file may give an address, which stands for that name beside it."""
    version: int
    micro: WakeWordSettings


def read_manifest(path: Path) -> Manifest:
    manifest = read_record(file := InputFile(str(path)), Manifest, "a microWakeWord manifest")
    if manifest.version > 1 and "feature_step_size" not in manifest.micro.model_fields_set:
        raise file.error("lacks micro.feature_step_size")
    named = manifest.model
    model = path.parent / (named.rpartition("/")[2] if "://" in named else named)
    if not model.is_file():
        fix = f"Nothing is downloaded: put it at {model}"
        raise file.error(f"names the model {named!r}, which is not there", fix)
    return manifest.model_copy(update={"model": str(model)})
