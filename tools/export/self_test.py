"""A golden as the tables of its C self-test."""

import numpy as np

from microtwin.schema import Model
from microtwin.schema.tensor import Array
from microtwin.tools.export import c_text
from microtwin.tools.golden import Golden, Tolerance
from microtwin.tools.golden.checking import require_same_ports
from microtwin.tools.golden.checksums import checksum, is_judged, sum_allowance
from microtwin.tools.golden.comparison import float_allowance
from microtwin.tools.golden.layers import match_layers, outline
from microtwin.tools.golden.storage import golden_id

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _float(value: float) -> str:
    return f"{min(value, _LARGEST_FLOAT):.9e}f"


def _element(values: Array) -> str:
    """How the self-test reads a value: as a float, or as an integer of so many bytes."""
    if values.dtype == np.float32:
        return "REAL"
    return f"{'-' * (values.dtype.kind == 'i')}{min(values.itemsize, 8)}"


def _port(stack: Array, tolerance: Tolerance) -> dict[str, object]:
    real = stack.dtype == np.float32
    allowances = (float_allowance(run, tolerance) if real else tolerance.steps for run in stack)
    return {
        "data": c_text.byte_list(stack.tobytes()),
        "bytes": stack.nbytes // len(stack),
        "element": _element(stack),
        "allowances": [_float(allowance) for allowance in allowances],
    }


def _check(values: Array, tolerance: Tolerance) -> str:
    allowance = sum_allowance(values, tolerance) if values.dtype == np.float32 else 0
    return f"{{0x{checksum(values):08x}u, {_float(allowance)}}}"


def _partly_undefined(model: Model) -> set[int]:
    """SignalEnergy leaves the bins outside its range as the arena was, until a slice drops them."""
    found: set[int] = set()
    tensors = model.main.tensors
    for operator in model.main.operators:
        sizes = {tensors[index].size for index in found.intersection(operator.inputs)}
        is_source = operator.name == "SignalEnergy"
        found.update(i for i in operator.outputs if is_source or tensors[i].size in sizes)
    return found


def self_test_values(golden: Golden, model: Model, tolerance: Tolerance) -> dict[str, object]:
    """Layers are known by the tensor indices of `model`, which may differ from the golden's."""
    current, undefined = outline(model.main), _partly_undefined(model)
    require_same_ports(golden, current)
    layers = [
        {
            "tensor": layer.tensor.index,
            "number": number,
            "is_real": int(golden.layers[number].dtype == np.float32),
            "is_judged": int(is_judged(golden.layers[number], tolerance)),
            "label": c_text.comment(f"operator {layer.operator} ({layer.opcode})"),
            "checks": [_check(np.asarray(run), tolerance) for run in golden.layers[number]],
        }
        for number, layer in match_layers(golden._outline, current).items()
        if layer.tensor.index not in undefined
    ]
    return {
        "id": golden_id(golden),
        "runs": golden.runs,
        "resets": golden.resets.astype(int).tolist(),
        "inputs": [_port(stack, tolerance) for stack in golden.inputs],
        "outputs": [_port(stack, tolerance) for stack in golden.outputs],
        "layers": layers,
    }
