"""The names of a model's classes, from a file or from a list."""

import os
from collections.abc import Sequence

from microtwin.schema import InputError
from microtwin.tools import inputs
from microtwin.tools.io.files import PathLike

Labels = PathLike | Sequence[str]


def class_names(labels: Labels, count: int) -> list[str]:
    if isinstance(labels, str | os.PathLike):
        return inputs.read_labels(labels, count)
    if len(labels) != count:
        raise InputError(f"labels names {len(labels):,} classes, but the model has {count:,}")
    return [str(label) for label in labels]


def scored_class_names(labels: Labels, count: int) -> list[str]:
    """For a model that gives no score for the background, which a list may still name first."""
    try:
        return class_names(labels, count)
    except InputError as fault:
        try:
            background, *names = class_names(labels, count + 1)
        except InputError:
            raise fault from None
        if count > 1 and background.strip("_? ").lower() not in ("", "background", "unlabeled"):
            raise
        return names
