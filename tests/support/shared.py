"""The reference material beside the checkout."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

# In CI, a test that misses the folder fails instead.
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir() and not os.environ.get("CI"),
    reason="the reference models in ../shared are absent",
)


def shared_json(path):
    """Empty where the folder is absent, so that parametrised tests can be collected."""
    return json.loads((SHARED / path).read_text()) if SHARED.is_dir() else {}


MODELS = {
    name.removesuffix(".tflite"): entry for name, entry in shared_json("models/index.json").items()
}
TFLM_MODELS = [name for name, entry in MODELS.items() if entry["tflm_head"] is not None]


def model_path(name):
    return SHARED / "models" / f"{name}.tflite"
