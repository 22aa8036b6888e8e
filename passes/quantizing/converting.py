"""Rewrites each float operator as an integer one."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin import schema
from microtwin.interpreter import CONFIGURE, Node, any_matches
from microtwin.interpreter.core import primitives
from microtwin.interpreter.core.primitives import Lstm, Map, Weighted
from microtwin.passes.builder import GraphBuilder, GraphEdit
from microtwin.passes.calls import per_tensor, symmetric
from microtwin.passes.quantizing.scales import Affine, Recipe, Scales
from microtwin.passes.quantizing.statistics import Statistics
from microtwin.passes.quantizing.weights import round_weights, weight_scales
from microtwin.passes.rewrite import Rewrite
from microtwin.schema import Activation, Array, Model, ModelError, Op, Quantization, Tensor, affine

EQUALIZATION = "MicrotwinEqualization"
"""Metadata with JSON: for each equalised tensor's name, the factor of each of its channels."""


def quantize_graph(statistics: Statistics, recipe: Recipe) -> Rewrite:
    """Return the integer model. An operator that has no integer form stays float."""
    edit, scales = GraphEdit(statistics.graph), Scales(statistics, recipe).choose()
    edit.store_shapes()
    for subgraph, nodes in enumerate(statistics.graph.nodes):
        converter = _Converter(edit, subgraph, statistics, recipe, scales)
        for node in nodes:
            if any(tensor.type == "float32" for tensor in (*node.inputs, *node.outputs)):
                with edit.editor.subgraphs[subgraph].replacing(node.operator):
                    converter.convert(node)
    main, recorded = edit.editor.main, {}
    for index, factors in scales.factors.items():
        tensor = main.tensors[index]
        is_unique = tensor.name and sum(t.name == tensor.name for t in main.tensors) == 1
        name = tensor.name if is_unique else f"{tensor.name}_equalized{index}"
        recorded[main.update(tensor, name=name).name] = [float(f"{x:.5g}") for x in factors]
    if recorded:
        edit.editor.metadata[EQUALIZATION] = json.dumps(recorded, separators=(",", ":")).encode()
    return edit.finish()


def equalized_tensors(model: Model) -> dict[int, Tensor]:
    """Return each equalised tensor with the scales that give the values of the float model."""
    try:
        recorded = json.loads(bytes(model.metadata.get(EQUALIZATION, b"{}")))
        factors = {str(name): np.array(row, np.float32, ndmin=1) for name, row in recorded.items()}
    except (ValueError, TypeError, AttributeError):
        raise ModelError(f"has damaged {EQUALIZATION} metadata", model.locate(0)) from None
    found = {}
    for tensor in model.main.tensors:
        if tensor.name in factors and factors[tensor.name].shape == tensor.shape[-1:]:
            (scale, zero_point), each = affine(tensor), factors[tensor.name]
            true = Quantization(scale / each, np.full(len(each), zero_point), len(tensor.shape) - 1)
            found[tensor.index] = replace(tensor, quantization=true)
    return found


class _Converter:
    """Converts the operators of one subgraph, in their order."""

    def __init__(
        self, edit: GraphEdit, subgraph: int, statistics: Statistics, recipe: Recipe, scales: Scales
    ) -> None:
        self._edit, self._editor, self._graph = edit, edit.editor.subgraphs[subgraph], edit.graph
        self._moments, self._ranges = statistics.moments, statistics.ranges
        self._recipe, self._scales, self._is_wide = recipe, scales, recipe.activations == "int16"
        self._twins: dict[int, Tensor] = {}
        """The integer tensor for each float activation that has been reached."""

    def convert(self, node: Node) -> None:
        if not self._has_integer_form(node):
            self._keep_float(node)
            return
        if isinstance(node.primitive, Lstm):
            self._lstm(node)
        else:
            outputs = [self._integer(node, tensor, is_written=True) for tensor in node.outputs]
            fixed = self._scales.fixed_output(node)
            if fixed and fixed != affine(outputs[0]):
                demanded = self._editor.tensor(outputs[0], quantization=per_tensor(*fixed))
                self._emit(node, [demanded])
                self._editor.add(Op.QUANTIZE, [demanded], outputs)
            else:
                self._emit(node, outputs)
        for tensor in node.outputs:
            if self._stays_float(node, tensor):
                self._editor.add(Op.DEQUANTIZE, [self._twins[tensor.index]], [tensor])

    def _emit(self, node: Node, outputs: list[Tensor]) -> None:
        editor, opcode = self._editor, node.operator.opcode
        if opcode in (Op.QUANTIZE, Op.DEQUANTIZE):
            source, (target,) = self._integer(node, node.input(0)), outputs
            is_same = (source.type, affine(source)) == (target.type, affine(target))
            if not (is_same and self._edit.forward(node.subgraph, source, target)):
                editor.add(Op.QUANTIZE, [source], outputs)
        elif node.weights:
            editor.copy(node.operator, self._weighted_operands(node, outputs[0]), outputs)
        elif self._recipe.makes_mean(node):
            inputs = self._integer(node, node.input(0)), editor.constant([1, 2])
            editor.add(Op.MEAN, inputs, outputs, keep_dims=True)
        elif (factor := _as_factor(node)) is not None:
            data = other = self._integer(node, node.input(0))
            if isinstance(factor, np.ndarray):
                form = self._recipe.covering(float(factor.min()), float(factor.max()))
                other = self._constant(factor, form)
            activation = node.options.get("fused_activation_function", 0)
            editor.add(Op.MUL, [data, other], outputs, fused_activation_function=activation)
        elif self._has_kernel(node):
            operands = [tensor and self._integer(node, tensor) for tensor in node.operands]
            if opcode == Op.PRELU and self._is_wide:
                slopes = np.asarray(node.known(1))
                narrow = Recipe().covering(slopes.min(), slopes.max(), symmetric=True)
                operands[1] = self._constant(slopes, narrow, "int8")
            editor.copy(node.operator, operands, outputs)
        else:
            self._look_up(node, outputs[0])

    def _has_kernel(self, node: Node) -> bool:
        """Return whether microtwin runs it on integers. If TFLM does not, `fix` has a way out."""
        found = CONFIGURE.get(node.operator.opcode)

        def types(tensors: Sequence[Tensor | None]) -> tuple[str | None, ...]:
            kinds = (tensor.type if tensor else None for tensor in tensors)
            return tuple(self._recipe.activations if kind == "float32" else kind for kind in kinds)

        rows = (*found.types, *found.extra_types) if found else ()
        # These would compute on the stored integers, as if they had no scale.
        ignores_scales = node.operator.opcode in (Op.CAST, Op.NEG, Op.ZEROS_LIKE)
        return not ignores_scales and any_matches(rows, types(node.operands), types(node.outputs))

    def _has_integer_form(self, node: Node) -> bool:
        primitive = node.primitive
        if isinstance(primitive, Lstm):
            is_plain = isinstance(primitive.cell, primitives.FloatCell) and primitive.cell.is_plain
            is_stored = all(t.is_constant or t.is_variable for t in node.inputs[1:])
            has_tanh = node.options.fused_activation_function == Activation.TANH
            return is_plain and is_stored and has_tanh
        if node.weights:
            is_stored = node.weights.is_constant and (not node.bias or node.bias.is_constant)
            return is_stored and isinstance(primitive, Weighted)
        if node.operator.opcode == Op.PRELU and self._is_wide:
            return node.input(1).is_constant  # The int16 kernel takes int8 slopes.
        if node.operator.opcode in (Op.QUANTIZE, Op.DEQUANTIZE) or _as_factor(node) is not None:
            return True
        is_function = isinstance(primitive, Map) and len(node.inputs) == 1 and not primitive.failure
        has_table = is_function and {t.type for t in (*node.inputs, *node.outputs)} == {"float32"}
        return self._has_kernel(node) or (has_table and not self._is_wide)

    def _stays_float(self, node: Node, tensor: Tensor) -> bool:
        """Return whether the float tensor is needed beside its integer twin."""
        main = self._graph.model.main
        if tensor.type != "float32" or node.subgraph:
            return False
        if tensor.index in (*main.inputs, *main.outputs):
            return self._recipe.float_io
        users = *self._graph.readers(0, tensor), self._graph.writer(0, tensor)
        return not all(self._has_integer_form(user) for user in users if user)

    def _integer(self, node: Node, tensor: Tensor, *, is_written: bool = False) -> Tensor:
        """Return the integer form of an operand. A float one that exists is quantised here."""
        if tensor.type != "float32":
            return tensor
        if (values := tensor.values()) is not None:
            return self._constant(values, self._scales.of(node, tensor))
        if tensor.index not in self._twins:
            stays, scale = self._stays_float(node, tensor), self._scales.of(node, tensor)
            make = self._editor.tensor if stays else self._editor.update
            twin = make(tensor, type=self._recipe.activations, quantization=per_tensor(*scale))
            self._twins[tensor.index] = twin
            if stays and not is_written:
                self._editor.add(Op.QUANTIZE, [tensor], [twin])
        return self._twins[tensor.index]

    def _constant(self, values: Array, form: Affine, type: str = "") -> Tensor:
        like = Tensor(0, "", values.shape, type or self._recipe.activations, per_tensor(*form))
        return self._editor.constant(np.asarray(schema.quantize(values, like)), like.quantization)

    def _keep_float(self, node: Node) -> None:
        """Leave an operator as it is. Only the model's inputs and outputs need converting."""
        editor, main, op = self._editor, self._graph.model.main, node.operator
        ports = () if self._recipe.float_io or node.subgraph else (*main.inputs, *main.outputs)
        stand_ins = {
            t.index: editor.tensor(t)
            for t in (*node.inputs, *node.outputs)
            if t.type == "float32" and t.index in ports and not t.is_constant
        }
        for tensor in (t for t in node.inputs if t.index in stand_ins):
            editor.add(Op.DEQUANTIZE, [self._integer(node, tensor)], [stand_ins[tensor.index]])
        editor.copy(op, *([stand_ins.get(i, i) for i in side] for side in (op.inputs, op.outputs)))
        for tensor in (t for t in node.outputs if t.index in stand_ins):
            editor.add(Op.QUANTIZE, [stand_ins[tensor.index]], [self._integer(node, tensor)])

    def _look_up(self, node: Node, output: Tensor) -> None:
        source = self._integer(node, node.input(0))
        reals = schema.dequantize(primitives.every_value(source.dtype), source).astype(np.float32)
        with np.errstate(all="ignore"):
            table = np.nan_to_num(primitives.Evaluator(node.primitive_as(Map).expression)(reals))
        builder = GraphBuilder(self._edit, node)
        result = builder.looked_up(source, schema.quantize(table, output), output)
        for call in builder.calls:
            results = [output] if call.result is result else call.results
            self._editor.add(call.opcode, call.operands, results)

    def _weighted_operands(self, node: Node, output: Tensor) -> list[Tensor | None]:
        total, roles, recipe = node.weighted_sum, node.roles, self._recipe
        assert total.weights is not None and total.bias is not None and roles.weights and roles.bias
        axis, factors = total.channel_axis, self._scales.factors
        data = self._integer(node, node.data)
        filters = total.weights.swapaxes(0, axis).astype(np.float64)
        channels, depth, size = len(filters), filters.shape[-1], filters[0].size
        groups, input_scale = getattr(node.primitive, "groups", 1), affine(data)[0]
        # The weights take on the equalisation of the output, and undo that of the input.
        outward = factors.get(node.output.index, np.ones(channels))
        inward = factors.get(node.data.index, np.ones(groups * depth))
        inward = np.tile(inward.reshape(groups, 1, -1), size // depth)
        weights = filters.reshape(channels, size) * outward[:, None]
        weights, bias = weights.reshape(groups, -1, size) / inward, total.bias * outward
        rows, bias_bits = weights.reshape(channels, size), 46 if self._is_wide else 32
        scales = weight_scales(rows, bias, input_scale, affine(output)[0], bias_bits)
        if node.operator.opcode == Op.FULLY_CONNECTED and not recipe.dense_per_channel:
            scales = scales.max(keepdims=True)
        units = np.broadcast_to(scales, bias.shape).reshape(groups, -1, 1)
        moments = self._moments.get(node.operator.index) if recipe.is_tuned else None
        mean, covariance = moments.result() if moments else (np.zeros_like(inward[:, 0]), None)
        if covariance is not None:
            covariance = covariance * inward * inward.swapaxes(1, 2)
        steps = round_weights(weights / units, covariance)
        bias = bias + ((weights - steps * units) * mean[:, None] * inward).sum(2).ravel()
        stored = np.ascontiguousarray(steps.reshape(filters.shape).swapaxes(0, axis), np.int8)
        operands = dict(enumerate(node.operands)) | {
            node.data_positions[0]: data,
            roles.weights: self._editor.constant(stored, symmetric(scales, axis)),
            roles.bias: self._bias(bias, scales * np.float32(input_scale)),
        }
        return [operands.get(index) for index in range(max(operands) + 1)]

    def _bias(self, bias: Array, scales: Array) -> Tensor:
        dtype, limit = (np.int64, 2**47) if self._is_wide else (np.int32, 2**31)
        stored = np.rint(bias / scales).clip(-limit, limit - 1).astype(dtype)
        return self._editor.constant(stored, symmetric(scales))

    def _lstm(self, node: Node) -> None:
        """Give each gate's weights one scale, and the cell int16 with a power of two."""
        editor, operands = self._editor, node.operands
        operands[0] = data = self._integer(node, node.input(0))
        output = self._integer(node, node.output, is_written=True)
        gates = zip(Lstm.INPUT_WEIGHTS, Lstm.RECURRENT_WEIGHTS, Lstm.BIASES, strict=True)
        for inward, recurrent, bias in gates:
            for position, source in ((recurrent, output), (inward, data)):
                weights, offsets = np.asarray(node.known(position)), np.asarray(node.known(bias))
                scales = weight_scales(weights, offsets, affine(source)[0], 2**-12, 32)
                scale = scales.max(keepdims=True)
                stored = round_weights(weights / scale).astype(np.int8)
                operands[position] = editor.constant(stored, symmetric(scale))
            operands[bias] = self._bias(offsets, scale * np.float32(affine(data)[0]))
        hidden, cell = node.input(Lstm.HIDDEN), node.input(Lstm.CELL)
        editor.update(hidden, type=output.type, quantization=output.quantization)
        bits = np.ceil(np.log2(max(np.abs(self._ranges[cell.index]).max(), 1)))
        editor.update(cell, type="int16", quantization=per_tensor(2.0 ** (bits - 15), 0))
        # LiteRT demands five intermediates, and reads the hidden state's scale from the last.
        blank = Tensor(0, "", (0,), "float32")
        last = replace(blank, type=output.type, quantization=output.quantization)
        intermediates = tuple(editor.tensor(like).index for like in (*[blank] * 4, last))
        editor.copy(replace(node.operator, intermediates=intermediates), operands, [output])


def _as_factor(node: Node) -> Array | Tensor | None:
    """Return what to multiply the first input by, if the operator is no more than that."""
    opcode = node.operator.opcode
    if opcode == Op.DIV and (divisors := node.known(1)) is not None and divisors.all():
        return np.asarray(1 / divisors) if divisors.dtype == np.float32 else None
    if opcode in (Op.NEG, Op.ZEROS_LIKE) and node.output.type == "float32":
        return np.array(-1 if opcode == Op.NEG else 0, np.float32)
    return node.input(0) if opcode == Op.SQUARE and node.output.type == "float32" else None
