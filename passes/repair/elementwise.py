"""Repairs of operators that work value by value, or row by row."""

import math
from itertools import groupby

import numpy as np

from microtwin.interpreter import Trait, output_requantization, with_extent
from microtwin.interpreter.core.primitives import Map
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.calls import as_int8, per_tensor, shaped
from microtwin.schema import Activation, Op, Shape, Tensor, affine

_VECTOR = 8
_RANGES: dict[int, tuple[int, int]] = {Op.RELU_N1_TO_1: (-1, 1), Op.RELU_0_TO_1: (0, 1)}
_LARGEST_POWER = 8


def look_up_in_table(b: GraphBuilder) -> Result:
    """Replace a function of one 8-bit value by a table of its 256 results."""
    node, primitive = b.node, b.node.primitive
    if not isinstance(primitive, Map) or primitive.failure or (table := primitive.table) is None:
        return None
    source, output = node.input(0), node.output
    if output.type not in ("int8", "uint8", "float32"):
        return None
    if source.type == "uint8":
        source, table = b.signed(source), np.roll(table, 128)
    if output.type != "uint8":
        return b.looked_up(source, table, output)
    return b.unsigned(b.looked_up(source, (table ^ 128).view(np.int8), as_int8(output)))


def cast_from_uint8(b: GraphBuilder) -> Result:
    source, output = b.node.input(0), b.node.output
    if source.type != "uint8" or output.type not in ("float32", "int32", "int16"):
        return None
    reals = b.dequantized(b.relabelled(source, per_tensor(1, 0)))
    return reals if output.type == "float32" else b.emit(Op.CAST, [reals], output)


def dequantize_inputs(b: GraphBuilder) -> Result:
    """Dequantise the inputs of an operator that computes in float anyway."""
    if all(tensor.type == "float32" for tensor in b.node.inputs):
        return None
    return b.with_operands([b.dequantized(tensor) for tensor in b.node.inputs])


def rescale_relu6(b: GraphBuilder) -> Result:
    """Put a RELU first, since that rescales and TFLM's RELU6 does not."""
    source, output = b.node.input(0), b.node.output
    if affine(source) == affine(output):
        return None
    rescaled = b.emit(Op.RELU, [source], output)
    scale, zero_point = affine(output)
    exceeds_6 = (np.iinfo(output.dtype).max - zero_point) * scale > 6
    return b.clone_op([rescaled]) if exceeds_6 else rescaled


def separate_activation(b: GraphBuilder) -> Result:
    node = b.node
    if node.options.fused_activation_function == Activation.NONE or node.output.dtype.kind != "i":
        return None
    stage, bounds = output_requantization(node), np.iinfo(node.output.dtype)
    plain = b.clone_op([], fused_activation_function=Activation.NONE)
    low = None if stage.low == bounds.min else stage.low
    high = None if stage.high == bounds.max else stage.high
    return b.clamped(plain, low, high)


def softmax_by_rows(b: GraphBuilder) -> Result:
    source = b.node.input(0)
    shape = source.size // source.shape[-1], source.shape[-1]
    return b.clone_op([b.reshaped(source, shape)], shape)


def merge_axes(b: GraphBuilder) -> Result:
    """Compute at rank 4, by merging neighbouring axes along which the operands broadcast alike."""
    node, shape = b.node, b.node.output.shape
    if Trait.ELEMENTWISE not in node.traits:
        return None
    shapes = [(1,) * (len(shape) - len(t.shape)) + t.shape for t in node.inputs]
    axes = (axis for axis, extent in enumerate(shape) if extent != 1)
    runs = [list(run) for _, run in groupby(axes, lambda axis: [s[axis] == 1 for s in shapes])]
    if len(runs) > 4:
        return None

    def merged(old: Shape) -> Shape:
        return (1,) * (4 - len(runs)) + tuple(math.prod(old[axis] for axis in run) for run in runs)

    operands = [b.reshaped(t, merged(s)) for t, s in zip(node.inputs, shapes, strict=True)]
    return b.clone_op(operands, merged(shape))


def multiply_whole_vectors(b: GraphBuilder) -> Result:
    """Pad the operands along the cheapest axis, and align a constant by copying it to the arena."""
    shape = b.node.output.shape or (1,)
    size = math.prod(shape)
    missing = {axis: -n % (_VECTOR // math.gcd(_VECTOR, size // n)) for axis, n in enumerate(shape)}
    axis = min(missing, key=lambda axis: missing[axis] / shape[axis])
    operands = []
    for tensor in b.node.inputs:
        filled = b.extended(b.reshaped(tensor, shape), axis, missing[axis])
        operands.append(filled if filled.data is None else b.copied(filled, filled))
    product = b.clone_op(operands, with_extent(shape, axis, shape[axis] + missing[axis]))
    return b.sliced(product, axis, 0, shape[axis])


def select_by_broadcast(b: GraphBuilder) -> Result:
    """Use SELECT_V2. SELECT's condition may have one value for each index of the first axis."""
    condition, *choices = b.node.inputs
    spare = len(b.node.output.shape) - len(condition.shape)
    spread = b.reshaped(condition, condition.shape + (1,) * spare)
    return b.emit(Op.SELECT_V2, [spread, *choices], b.node.output)


def select_by_arithmetic(b: GraphBuilder) -> Result:
    """Select int32 values as c * x + (1 - c) * y, which cannot overflow."""
    condition, *choices = b.node.inputs
    if b.node.output.type != "int32":
        return None
    mask = b.cast(condition, "int32")
    masks = mask, b.emit(Op.SUB, [b.constant(1), mask], mask)
    terms = (_apply(b, Op.MUL, *pair) for pair in zip(masks, choices, strict=True))
    return _apply(b, Op.ADD, *terms)


def any_by_all(b: GraphBuilder) -> Result:
    source, axes = b.node.inputs
    inverse = b.emit(Op.LOGICAL_NOT, [source], source)
    none = b.emit(Op.REDUCE_ALL, [inverse, axes], b.node.output, **b.node.options)
    return b.emit(Op.LOGICAL_NOT, [none], none)


def _apply(b: GraphBuilder, opcode: int, *operands: Tensor | float, **options: int) -> Tensor:
    """Emit a broadcasting operator. Numbers become float32 constants."""
    tensors = [
        operand if isinstance(operand, Tensor) else b.constant(np.array(operand, np.float32))
        for operand in operands
    ]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return b.emit(opcode, tensors, shaped(tensors[0], shape), **options)


def _mean(b: GraphBuilder, source: Tensor, axes: list[int]) -> Tensor:
    shape = [1 if axis in axes else extent for axis, extent in enumerate(source.shape)]
    return b.emit(Op.MEAN, [source, b.constant(axes)], shaped(source, shape), keep_dims=True)


def _normalized(b: GraphBuilder, source: Tensor, axes: list[int], gamma: Tensor) -> Tensor:
    power = _mean(b, _apply(b, Op.MUL, source, source), axes)
    factor = _apply(b, Op.RSQRT, _apply(b, Op.ADD, power, b.node.options.epsilon))
    return _apply(b, Op.MUL, _apply(b, Op.MUL, source, factor), gamma)


def spell_out(b: GraphBuilder) -> Result:
    """Replace a float32 operator that TFLM lacks by its definition."""
    node, opcode = b.node, b.node.operator.opcode
    source = node.input(0)
    if source.type != "float32":
        return None
    if opcode in _RANGES:
        return b.clamped(source, *_RANGES[opcode])
    if opcode == Op.GELU:
        return _tanh_gelu(b) if node.options.approximate else None
    if opcode == Op.POW:
        return _power(b)
    last = len(source.shape) - 1
    if opcode == Op.RMS_NORM:
        return _normalized(b, source, [last], b.reshaped(node.input(1), [node.input(1).size]))
    axes, after_channels = ([1, 2], []) if last == 3 else ([2], [1])
    gamma, beta = (b.reshaped(tensor, [tensor.size, *after_channels]) for tensor in node.inputs[1:])
    centred = _apply(b, Op.SUB, source, _mean(b, source, axes))
    scaled = _normalized(b, centred, axes, gamma)
    activation = node.options.fused_activation_function
    return _apply(b, Op.ADD, scaled, beta, fused_activation_function=activation)


def approximate_gelu(b: GraphBuilder) -> Result:
    return _tanh_gelu(b) if b.node.output.type == "float32" else None


def _tanh_gelu(b: GraphBuilder) -> Tensor:
    """x (1 + tanh u) / 2 is x times the logistic of 2 u, with u = √(2/π) x (1 + 0.044715 x²)."""
    source, slope = b.node.input(0), 2 * math.sqrt(2 / math.pi)
    curve = _apply(b, Op.MUL, _apply(b, Op.MUL, source, source), 0.044715 * slope)
    argument = _apply(b, Op.MUL, _apply(b, Op.ADD, curve, slope), source)
    return _apply(b, Op.MUL, _apply(b, Op.LOGISTIC, argument), source)


def _power(b: GraphBuilder) -> Tensor | None:
    base, exponents = b.node.input(0), b.node.known(1)
    if exponents is None or base.shape != b.node.output.shape:
        return None
    exponent, *others = np.unique(exponents).tolist()
    if not others and abs(exponent) == 0.5:
        return _apply(b, Op.SQRT if exponent > 0 else Op.RSQRT, base)
    if others or not 1 <= abs(exponent) <= _LARGEST_POWER or exponent % 1:
        return None
    result = base
    for _ in range(int(abs(exponent)) - 1):
        result = _apply(b, Op.MUL, result, base)
    return result if exponent > 0 else _apply(b, Op.DIV, 1.0, result)
