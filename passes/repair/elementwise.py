"""Repairs of operators that work value by value, or row by row."""

import math

import numpy as np

from microtwin.interpreter import ElementMap, affine, output_stage, with_extent
from microtwin.passes.repair.site import Result, Site, as_int8, at_each_node, per_tensor, shaped
from microtwin.schema import Activation, Op, Tensor

_VECTOR = 8
_RANGES: dict[int, tuple[int, int]] = {Op.RELU_N1_TO_1: (-1, 1), Op.RELU_0_TO_1: (0, 1)}
_LARGEST_POWER = 8


@at_each_node
def look_up_in_table(site: Site) -> Result:
    """Any function of one 8-bit value has only 256 results."""
    node = site.node
    if not isinstance(node.params, ElementMap) or (table := node.params.table) is None:
        return None
    source, output = node.input(0), node.output
    if output.type not in ("int8", "uint8", "float32"):
        return None
    if source.type == "uint8":
        source, table = site.signed(source), np.roll(table, 128)
    if output.type != "uint8":
        return site.looked_up(source, table, output)
    return site.unsigned(site.looked_up(source, (table ^ 128).view(np.int8), as_int8(output)))


@at_each_node
def cast_from_uint8(site: Site) -> Result:
    source, output = site.node.input(0), site.node.output
    if source.type != "uint8" or output.type not in ("float32", "int32", "int16"):
        return None
    plain = site.relabelled(source, per_tensor(1, 0))
    reals = site.dequantized(plain)
    return reals if output.type == "float32" else site.emit(Op.CAST, [reals], output)


@at_each_node
def dequantize_inputs(site: Site) -> Result:
    """For an operator that computes in float anyway."""
    if all(tensor.type == "float32" for tensor in site.node.inputs):
        return None
    reals = [site.dequantized(tensor) for tensor in site.node.inputs]
    return site.emit_several(site.node.operator, reals, site.node.outputs)


@at_each_node
def rescale_relu6(site: Site) -> Result:
    """RELU rescales, which TFLM's RELU6 does not."""
    source, output = site.node.input(0), site.node.output
    if affine(source) == affine(output):
        return None
    rescaled = site.emit(Op.RELU, [source], output)
    scale, zero_point = affine(output)
    return (
        site.again([rescaled])
        if (np.iinfo(output.dtype).max - zero_point) * scale > 6
        else rescaled
    )


@at_each_node
def separate_activation(site: Site) -> Result:
    node = site.node
    if node.options.fused_activation_function == Activation.NONE or node.output.dtype.kind != "i":
        return None
    stage, bounds = output_stage(node), np.iinfo(node.output.dtype)
    plain = site.again([], fused_activation_function=Activation.NONE)
    low, high = (None if v in (bounds.min, bounds.max) else v for v in (stage.low, stage.high))
    return site.clamped(plain, low, high)


@at_each_node
def softmax_by_rows(site: Site) -> Result:
    source = site.node.input(0)
    shape = source.size // source.shape[-1], source.shape[-1]
    return site.again([site.reshaped(source, shape)], shape)


@at_each_node
def multiply_whole_vectors(site: Site) -> Result:
    """The operands are filled up along the cheapest axis. The arena aligns a constant's copy."""
    shape = site.node.output.shape or (1,)
    size = math.prod(shape)
    missing = {axis: -n % (_VECTOR // math.gcd(_VECTOR, size // n)) for axis, n in enumerate(shape)}
    axis = min(missing, key=lambda axis: missing[axis] / shape[axis])
    operands = []
    for tensor in site.node.inputs:
        filled = site.extended(site.reshaped(tensor, shape), axis, missing[axis])
        operands.append(filled if filled.data is None else site.copied(filled, filled))
    product = site.again(operands, with_extent(shape, axis, shape[axis] + missing[axis]))
    return site.sliced(product, axis, 0, shape[axis])


@at_each_node
def select_by_broadcast(site: Site) -> Result:
    """SELECT's condition may have one value for each index of the first axis."""
    condition, *choices = site.node.inputs
    spare = len(site.node.output.shape) - len(condition.shape)
    spread = site.reshaped(condition, condition.shape + (1,) * spare)
    return site.emit(Op.SELECT_V2, [spread, *choices], site.node.output)


@at_each_node
def any_by_all(site: Site) -> Result:
    source, axes = site.node.inputs
    inverse = site.emit(Op.LOGICAL_NOT, [source], source)
    none = site.emit(Op.REDUCE_ALL, [inverse, axes], site.node.output, **site.node.options)
    return site.emit(Op.LOGICAL_NOT, [none], none)


def _apply(site: Site, opcode: int, *operands: Tensor | float, **options: int) -> Tensor:
    """A float32 operator."""
    tensors = [
        operand if isinstance(operand, Tensor) else site.constant(np.array(operand, np.float32))
        for operand in operands
    ]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return site.emit(opcode, tensors, shaped(tensors[0], shape), **options)


def _mean(site: Site, source: Tensor, axes: list[int]) -> Tensor:
    shape = [1 if axis in axes else extent for axis, extent in enumerate(source.shape)]
    return site.emit(Op.MEAN, [source, site.constant(axes)], shaped(source, shape), keep_dims=True)


def _normalized(site: Site, source: Tensor, axes: list[int], gamma: Tensor) -> Tensor:
    power = _mean(site, _apply(site, Op.MUL, source, source), axes)
    factor = _apply(site, Op.RSQRT, _apply(site, Op.ADD, power, site.node.options.epsilon))
    return _apply(site, Op.MUL, _apply(site, Op.MUL, source, factor), gamma)


@at_each_node
def spell_out(site: Site) -> Result:
    """A float32 operator that TFLM lacks, by its definition."""
    node, opcode = site.node, site.node.operator.opcode
    source = node.input(0)
    if source.type != "float32":
        return None
    if opcode in _RANGES:
        return site.clamped(source, *_RANGES[opcode])
    if opcode == Op.GELU:
        return _tanh_gelu(site) if node.options.approximate else None
    if opcode == Op.POW:
        return _power(site)
    last = len(source.shape) - 1
    if opcode == Op.RMS_NORM:
        return _normalized(site, source, [last], site.reshaped(node.input(1), [node.input(1).size]))
    axes, after_channels = ([1, 2], []) if last == 3 else ([2], [1])
    gamma, beta = (
        site.reshaped(tensor, [tensor.size, *after_channels]) for tensor in node.inputs[1:]
    )
    centred = _apply(site, Op.SUB, source, _mean(site, source, axes))
    scaled, activation = (
        _normalized(site, centred, axes, gamma),
        node.options.fused_activation_function,
    )
    return _apply(site, Op.ADD, scaled, beta, fused_activation_function=activation)


@at_each_node
def approximate_gelu(site: Site) -> Result:
    return _tanh_gelu(site) if site.node.output.type == "float32" else None


def _tanh_gelu(site: Site) -> Tensor:
    """x (1 + tanh u) / 2 is x times the logistic of 2 u, with u = √(2/π) x (1 + 0.044715 x²)."""
    source, slope = site.node.input(0), 2 * math.sqrt(2 / math.pi)
    curve = _apply(site, Op.MUL, _apply(site, Op.MUL, source, source), 0.044715 * slope)
    argument = _apply(site, Op.MUL, _apply(site, Op.ADD, curve, slope), source)
    return _apply(site, Op.MUL, _apply(site, Op.LOGISTIC, argument), source)


def _power(site: Site) -> Tensor | None:
    base, exponents = site.node.input(0), site.node.known(1)
    if exponents is None or base.shape != site.node.output.shape:
        return None
    exponent, *others = np.unique(exponents).tolist()
    if not others and abs(exponent) == 0.5:
        return _apply(site, Op.SQRT if exponent > 0 else Op.RSQRT, base)
    if others or not 1 <= abs(exponent) <= _LARGEST_POWER or exponent % 1:
        return None
    result = base
    for _ in range(int(abs(exponent)) - 1):
        result = _apply(site, Op.MUL, result, base)
    return result if exponent > 0 else _apply(site, Op.DIV, 1.0, result)
