"""Which of several named arrays are a model's inputs, and which is their truth."""

import re
from collections.abc import Sequence

from microtwin.schema import InputError, Location, Tensor

_INPUT_WORDS = {"x", "input", "inputs", "images", "features", "data", "samples"}
_TRUTH_WORDS = {"y", "label", "labels", "target", "targets", "truth", "masks"}


def input_names(names: Sequence[str], tensors: Sequence[Tensor], source: str) -> list[str]:
    """By the tensors' names or positions. A single input may have a usual name, such as x_test."""
    positions = range(len(tensors))
    schemes = [
        [tensor.signature_name or tensor.name for tensor in tensors],
        [tensor.name for tensor in tensors],
        [f"input_{position}" for position in positions],
    ]
    if len(tensors) == 1:
        splits = {name: _split(name, _INPUT_WORDS) for name in names}
        usual = [name for name, split in splits.items() if split in ((), ("test",))]
        others = [name for name, split in splits.items() if split is not None]
        schemes += (found for found in (usual, others, list(names)) if len(found) == 1)
    schemes.append([f"arr_{position}" for position in positions])
    if found := next((scheme for scheme in schemes if set(scheme) <= set(names)), None):
        return found
    wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
    raise InputError(
        f"holds the arrays {list(names)}, but the model takes {wanted}",
        Location(source),
        f"Name them input_0, input_1 and so on, or choose one as {source}:NAME",
    )


def truth_name(names: Sequence[str], input_name: str | None, source: str) -> str | None:
    """y_val belongs to x_val. An array with no partner serves only if nothing else can own it."""
    truths = {name: split for name in names if (split := _split(name, _TRUTH_WORDS)) is not None}
    wanted = _split(input_name or "", _INPUT_WORDS) or ()
    found = [name for name, split in truths.items() if split == wanted]
    if not found and len(truths) == 1:
        (split,) = truths.values()
        owners = [name for name in names if _split(name, _INPUT_WORDS) == split]
        found = [] if set(owners) - {input_name} or (split and wanted) else list(truths)
    if truths and len(found) != 1:
        message = f"has {list(truths)}, but which is the truth of {input_name or 'the samples'}?"
        raise InputError(message, Location(source), f"Choose it as --truth {source}:NAME")
    return found[0] if found else None


def _split(name: str, words: set[str]) -> tuple[str, ...] | None:
    """What the name says beside one of the words, such as ("val",). None without any."""
    parts = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return tuple(part for part in parts if part not in words) if words & set(parts) else None
