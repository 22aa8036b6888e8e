"""Seeded damage to a model: to its fields, so that most mutants reach the kernels, or its bytes."""

import struct

import flatbuffers
import numpy as np
from circle_schema.v0_10.circle.Model import ModelT

from microtwin.schema import Op

INTEGERS = [0, 0, 0, 1, 1, 2, 3, 4, 5, 7, 16, 33, 127, 128, 255, 1000, 4097, 65536, 2**24]
INTEGERS += [2**30, 2**31 - 1, -1, -1, -2, -3, -128, -65536, -(2**31)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 1e-45, 1e-30, 1e-12, 1e-6, 300.0, 1e9, 1e30, 3e38]
FLOATS += [float("nan"), float("inf"), float("-inf")]
TYPE_CODES = [0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 7, 9, 9, 10, 13, 15, 16, 17]


def pick(rng, items):
    return items[rng.integers(len(items))]


def listed(values):
    return [] if values is None else np.asarray(values).tolist()


def changed_list(rng, values, choices):
    values = listed(values)
    position, action = rng.integers(len(values) + 1), rng.random()
    if action < 0.05:
        return []
    replacement = [] if action < 0.2 else [pick(rng, choices)]
    values[position : position + (action < 0.85)] = replacement
    return values


def one_shape(rng, model, graph):
    tensor = pick(rng, graph.tensors)
    tensor.shape = changed_list(rng, tensor.shape, INTEGERS)


def one_extent_everywhere(rng, model, graph):
    """Keeps the shapes consistent with each other."""
    old, new = (
        pick(rng, [*listed(pick(rng, graph.tensors).shape), 1]),
        abs(pick(rng, INTEGERS[:-1])),
    )
    for tensor in graph.tensors:
        tensor.shape = [new if extent == old else extent for extent in listed(tensor.shape)]


def one_axis_everywhere(rng, model, graph):
    axis, new = rng.integers(-2, 2), [pick(rng, INTEGERS[:19])] * (rng.random() < 0.8)
    for tensor in graph.tensors:
        if not tensor.buffer:
            tensor.shape = listed(tensor.shape)
            tensor.shape[axis : axis + 1 or None] = new


def open_results(rng, model, graph):
    """An empty shape is inferred, so other damage is not caught as a contradiction."""
    for op in graph.operators:
        for index in listed(op.outputs):
            graph.tensors[index % len(graph.tensors)].shape = []
            graph.tensors[index % len(graph.tensors)].shapeSignature = None


def types(rng, model, graph):
    chosen, new = pick(rng, graph.tensors), pick(rng, TYPE_CODES)
    alike = [tensor for tensor in graph.tensors if tensor.type == chosen.type]
    for tensor in alike if rng.random() < 0.5 else [chosen]:
        tensor.type = new


def quantization(rng, model, graph):
    tensor = pick(rng, graph.tensors)
    found, action = tensor.quantization, rng.random()
    if found is None or action < 0.1:
        tensor.quantization = pick(rng, [None, pick(rng, graph.tensors).quantization])
    elif action < 0.65:
        found.scale = changed_list(rng, found.scale, FLOATS)
    elif action < 0.9:
        found.zeroPoint = changed_list(rng, found.zeroPoint, [*INTEGERS, 2**63 - 1, -(2**63)])
    else:
        found.quantizedDimension = pick(rng, INTEGERS)


def storage(rng, model, graph):
    index = int(rng.integers(len(graph.tensors)))
    tensor, action = graph.tensors[index], rng.random()
    if action < 0.3:
        tensor.isVariable = not tensor.isVariable
    elif action < 0.7:
        graph.inputs = [*listed(graph.inputs), index]
    else:
        tensor.buffer = int(rng.integers(len(model.buffers)))
        graph.inputs = [i for i in listed(graph.inputs) if i != index]


def overwritten(rng, data):
    data = bytearray(data)
    if len(data) < 4:
        return data
    if rng.random() < 0.3:
        data[rng.integers(len(data))] = rng.integers(256)
    else:
        code, choices = pick(rng, [("<i", INTEGERS), ("<i", INTEGERS), ("<f", FLOATS)])
        struct.pack_into(code, data, 4 * rng.integers(len(data) // 4), pick(rng, choices))
    return data


def constants(rng, model, graph):
    if stored := [buffer for buffer in model.buffers if buffer.data is not None]:
        buffer = pick(rng, stored)
        buffer.data = np.frombuffer(overwritten(rng, buffer.data.tobytes()), np.uint8)


def wiring(rng, model, graph):
    owner = pick(rng, [*graph.operators, *graph.operators, graph])
    side = pick(rng, ["inputs", "inputs", "outputs"])
    setattr(owner, side, changed_list(rng, getattr(owner, side), range(-1, len(graph.tensors))))


def options(rng, model, graph):
    op = pick(rng, graph.operators)
    if op.customOptions is not None:
        op.customOptions = list(overwritten(rng, bytes(listed(op.customOptions))))
    elif op.builtinOptions is not None and vars(op.builtinOptions):
        name, old = pick(rng, list(vars(op.builtinOptions).items()))
        if isinstance(old, bool):
            setattr(op.builtinOptions, name, not old)
        elif isinstance(old, int | float):
            setattr(op.builtinOptions, name, pick(rng, FLOATS if type(old) is float else INTEGERS))
        elif not isinstance(old, bytes | str):
            setattr(op.builtinOptions, name, changed_list(rng, old, INTEGERS))


def opcode(rng, model, graph):
    code = pick(rng, model.operatorCodes)
    code.builtinCode = int(pick(rng, list(Op)))
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)


FIELD_DAMAGE = [one_shape, one_extent_everywhere, one_axis_everywhere, open_results, types]
FIELD_DAMAGE += [quantization, quantization, storage, constants, wiring, options, options, opcode]


def damaged_fields(rng, data):
    model = ModelT.InitFromPackedBuf(data)
    graphs = [graph for graph in model.subgraphs if graph.tensors and graph.operators]
    for _ in range(rng.integers(1, 4)):
        pick(rng, FIELD_DAMAGE)(rng, model, pick(rng, graphs))
    packer = flatbuffers.Builder(len(data))
    try:
        packer.Finish(model.Pack(packer), data[4:8])
    except TypeError:  # The value does not fit its field.
        return damaged_fields(rng, data)
    return bytes(packer.Output())


def damaged_bytes(rng, data):
    for _ in range(rng.integers(1, 5)):
        data = overwritten(rng, data)
    start, end = sorted(rng.integers(len(data) + 1, size=2))
    spliced = [data[:start], data[:start] + data[end:], data[:end] + data[start:]]
    return bytes(pick(rng, spliced) if rng.random() < 0.15 else data)


def damaged_model(rng, data):
    return (damaged_fields if rng.random() < 0.75 else damaged_bytes)(rng, data)
