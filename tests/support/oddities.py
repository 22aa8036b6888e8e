"""Generated models with what converters rarely write: odd scales, absent operands, stale shapes.

Each oddity edits a Builder's model in place, and returns False if it found nothing to edit.
"""

import zlib

import numpy as np

from support.builder import Builder, TensorRef


def _pick(b, items):
    items = list(items)
    return b.choice(*items) if items else None


def _scaled(b):
    return _pick(b, (tensor for tensor in b.graph.tensors if tensor.quantization))


def _written(b):
    indices = [index for operator in b.graph.operators for index in operator.outputs]
    return _pick(b, (b.graph.tensors[index] for index in indices))


def odd_scale(b):
    if tensor := _scaled(b):
        factor = 10 ** b.choice(b.rng.uniform(-3, 3), b.rng.uniform(-10, 6))
        tensor.quantization.scale = tensor.quantization.scale * np.float32(factor)
    return tensor


def odd_units(b):
    """The activations' ratios stay, as when a whole branch was dead during calibration."""
    factor = np.float32(10 ** b.rng.uniform(-9, 4))
    tensors = [tensor for tensor in b.graph.tensors if tensor.quantization and not tensor.buffer]
    for tensor in tensors:
        tensor.quantization.scale = tensor.quantization.scale * factor
    return tensors


def odd_zero_point(b):
    if tensor := _scaled(b):
        tensor.quantization.zeroPoint = np.full_like(
            tensor.quantization.zeroPoint, b.choice(0, 1, 127, b.integer(-128, 127))
        )
    return tensor


def no_scale(b):
    tensors = [tensor for tensor in b.graph.tensors if tensor.quantization]
    for tensor in tensors and b.choice(tensors, [b.choice(*tensors)]):
        tensor.quantization = None
    return tensors


def zero_scale(b):
    if tensor := _scaled(b):
        tensor.quantization.scale = tensor.quantization.scale * np.float32(0)
    return tensor


def no_zero_points(b):
    if tensor := _scaled(b):
        tensor.quantization.zeroPoint = None
    return tensor


def scale_per_channel(b):
    tensor = _scaled(b)
    if not (tensor and tensor.shape and len(tensor.quantization.scale) == 1):
        return False
    found, axis = tensor.quantization, b.choice(0, len(tensor.shape) - 1)
    found.quantizedDimension, count = axis, tensor.shape[axis]
    found.scale = (found.scale * b.rng.uniform(0.5, 2, count)).astype(np.float32)
    found.zeroPoint = np.repeat(found.zeroPoint, count)
    return True


def no_options(b):
    if operator := _pick(b, (op for op in b.graph.operators if op.builtinOptions)):
        operator.builtinOptions, operator.builtinOptionsType = None, 0
    return operator


def unused_tensor(b):
    type = b.choice("string", "variant", "float16", "int4", "complex64", "float64", "uint4")
    return b.tensor(b.choice((2,), (-1, 2), ()), type)


def variable_result(b):
    if tensor := _written(b):
        tensor.isVariable = True
    return tensor


def absent_operand(b):
    operator = _pick(b, (operator for operator in b.graph.operators if len(operator.inputs) > 1))
    if operator:
        operator.inputs[-1:] = b.choice([-1], [])
    return operator


def spare_operand(b):
    b.choice(*b.graph.operators).inputs.append(-1)
    return True


def computed_constant(b):
    """A stored operand becomes the output of a RESHAPE."""
    operator = b.graph.operators[-1]
    stored = [i for i in operator.inputs if i >= 0 and b.graph.tensors[i].buffer]
    if (index := _pick(b, stored)) is None:
        return False
    source = b.graph.tensors[index]
    copy = b.tensor(source.shape)
    b.graph.tensors[-1].type, b.graph.tensors[-1].quantization = source.type, source.quantization
    b.op("RESHAPE", [TensorRef(index, (), "")], [copy])
    b.graph.operators.insert(0, b.graph.operators.pop())
    operator.inputs[operator.inputs.index(index)] = copy.index
    return True


def stale_shape(b):
    """As converters store an axis that they left open."""
    tensor = _written(b)
    axes = [axis for axis, extent in enumerate(tensor.shape if tensor else ()) if extent > 1]
    if axes:
        tensor.shapeSignature, axis = list(tensor.shape), b.choice(*axes)
        tensor.shapeSignature[axis], tensor.shape[axis] = -1, 1
    return axes


def open_shape(b):
    tensor = _written(b)
    if tensor and tensor.shape:
        tensor.shape[b.integer(0, len(tensor.shape) - 1)] = -1
    return tensor and tensor.shape


def other_rank(b):
    if tensor := _written(b):
        shape = tensor.shape
        tensor.shape = b.choice([], [1, *shape], [*shape, 1], [n for n in shape if n != 1])
    return tensor


ODDITIES = (
    *[odd_scale] * 5,
    odd_units,
    odd_zero_point,
    no_scale,
    zero_scale,
    no_zero_points,
    scale_per_channel,
    no_options,
    unused_tensor,
    variable_result,
    absent_operand,
    spare_operand,
    computed_constant,
    stale_shape,
    open_shape,
    other_rank,
)


def _follow_with_a_reader(b):
    """A second operator, whose result depends on the shape that it is told."""
    index = b.graph.outputs[0]
    source = b.graph.tensors[index]
    joined = b.tensor([*source.shape[:-1], 2 * source.shape[-1]])
    b.graph.tensors[-1].type, b.graph.tensors[-1].quantization = source.type, source.quantization
    b.op("CONCATENATION", [TensorRef(index, (), "")] * 2, [joined], axis=-1)
    b.graph.outputs[0] = joined.index


def odd_model(case, seed, runs):
    """The oddity's name, the model's bytes and the inputs of each run."""
    b = Builder(zlib.crc32(f"{case.id} {seed}".encode()))
    case.generator(b, case.kind)
    first = b.graph.tensors[b.graph.outputs[0]] if b.graph.outputs else None
    if first and first.shape and b.integer(0, 3) == 0:
        _follow_with_a_reader(b)
    oddity = next(ODDITIES[i] for i in b.rng.permutation(len(ODDITIES)) if ODDITIES[i](b))
    return oddity.__name__, b.build(), [b.sample() for _ in range(runs)]
