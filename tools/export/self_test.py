"""A golden as the tables of its C self-test."""

import numpy as np

from microtwin.codegen import byte_list, comment
from microtwin.interpreter.core.primitives import every_value
from microtwin.passes import channel_scales
from microtwin.schema import Array, Model, is_per_channel
from microtwin.tools.common.encoding import carrier, same_encoding
from microtwin.tools.common.layers import match_layers, outline_of_model
from microtwin.tools.golden import Golden, Tolerance
from microtwin.tools.golden.checking import require_same_ports
from microtwin.tools.golden.device_log import checksum, is_judged, sum_allowance
from microtwin.tools.golden.storage import golden_id

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _float(value: float) -> str:
    return f"{min(value, _LARGEST_FLOAT):.9e}f"


def _element(values: Array) -> str:
    """Return how the self-test reads a value: as a float, or as an integer of so many bytes."""
    if values.dtype == np.float32:
        return "REAL"
    return f"{'-' * (values.dtype.kind == 'i')}{min(values.itemsize, 8)}"


def _port(stack: Array) -> dict[str, object]:
    data = byte_list(stack.tobytes())
    return {"data": data, "bytes": stack.nbytes // len(stack), "element": _element(stack)}


def _output(stack: Array, tolerance: Tolerance) -> dict[str, object]:
    """Return an output's table, with each run's allowance for each channel, the last axis first."""
    if stack.dtype != np.float32 or not stack.size:
        extents, allowances = [1], np.full(len(stack), tolerance.steps)
    else:
        runs = [channel_scales(np.squeeze(run))[::-1] for run in stack]
        scales = np.concatenate([axis.ravel() for run in runs for axis in run])
        extents = [axis.size for axis in runs[0]]
        allowances = tolerance.atol + tolerance.rtol * scales
    return _port(stack) | {"extents": extents, "allowances": list(map(_float, allowances))}


def _input(golden: Golden, position: int) -> dict[str, object]:
    """Return an input's table.

    The device feeds it itself if that is a copy or a look-up; otherwise its recorded values are
    replayed.
    """
    stack, target = golden.inputs[position], golden._outline.inputs[position].tensor
    replayed = _port(stack) | {"fed_by": None, "table": None}
    feed = next((feed for feed in golden.feeds if feed.input == position), None)
    if feed is None or not stack.size:
        return replayed
    source = golden._outline.outputs[feed.output].tensor
    fed = _port(stack[:1]) | {"fed_by": feed.output, "table": None}
    if same_encoding(source, target):
        return fed
    by_channel = is_per_channel(source) or is_per_channel(target)
    if source.dtype.itemsize == target.dtype.itemsize == 1 and not by_channel:
        table = carrier(source, target)(every_value(source.dtype))
        is_copy = table.tobytes() == bytes(range(256))
        return fed | {"table": None if is_copy else byte_list(table.tobytes())}
    return replayed


def _check(values: Array, tolerance: Tolerance) -> str:
    allowance = sum_allowance(values, tolerance) if values.dtype == np.float32 else 0
    return f"{{0x{checksum(values):08x}u, {_float(allowance)}}}"


def _partly_undefined(model: Model) -> set[int]:
    """Return the tensors that hold the bins which SignalEnergy leaves unwritten."""
    found: set[int] = set()
    tensors = model.main.tensors
    for operator in model.main.operators:
        sizes = {tensors[index].size for index in found.intersection(operator.inputs)}
        is_source = operator.name == "SignalEnergy"
        found.update(i for i in operator.outputs if is_source or tensors[i].size in sizes)
    return found


def self_test_values(golden: Golden, model: Model, tolerance: Tolerance) -> dict[str, object]:
    """Return the template's values.

    Layers go by the tensor indices of `model`, not the golden's.
    """
    current, undefined = outline_of_model(model), _partly_undefined(model)
    require_same_ports(golden, current)
    layers = [
        {
            "tensor": layer.tensor.index,
            "number": number,
            "is_real": int(golden.layers[number].dtype == np.float32),
            "is_judged": int(is_judged(golden.layers[number], tolerance)),
            "label": comment(f"operator {layer.operator} ({layer.opcode})"),
            "checks": [_check(np.asarray(run), tolerance) for run in golden.layers[number]],
        }
        for number, layer in match_layers(golden._outline, current).items()
        if layer.tensor.index not in undefined
    ]
    return {
        "id": golden_id(golden),
        "runs": golden.runs,
        "resets": golden.resets.astype(int).tolist(),
        "inputs": [_input(golden, position) for position in range(len(golden.inputs))],
        "outputs": [_output(stack, tolerance) for stack in golden.outputs],
        "layers": layers,
    }
