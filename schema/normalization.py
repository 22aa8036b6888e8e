"""Reading an input's mean and standard deviation from TensorFlow Lite's model metadata."""

from microtwin.schema.flatbuffer import Flatbuffer
from microtwin.schema.model import Model

_NORMALIZATION_OPTIONS = 1


def input_normalization(model: Model, tensor: int) -> tuple[list[float], list[float]] | None:
    """Return the mean and standard deviation that the metadata gives for an input, if any."""
    data = bytes(model.metadata.get("TFLITE_METADATA", b""))
    if data[4:8] != b"M001" or tensor not in model.main.inputs:
        return None
    position = model.main.inputs.index(tensor)
    # The slots are those of tflite-support's metadata_schema.fbs.
    for subgraph in Flatbuffer(data, model.source).root().tables(3)[:1]:
        for described in subgraph.tables(2)[position : position + 1]:
            for unit in described.tables(4):
                if unit.scalar(0, "B") == _NORMALIZATION_OPTIONS and (options := unit.table(1)):
                    mean, std = options.array(0, "f").tolist(), options.array(1, "f").tolist()
                    return (mean, std) if mean and std and all(std) else None
    return None
