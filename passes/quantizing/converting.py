"""Rewrites each float operator as an integer one."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter import CONFIGURE, Graph, Node, any_matches
from microtwin.interpreter.core.primitives import (
    Evaluator,
    FloatCell,
    Lstm,
    Map,
    Weighted,
    every_value,
)
from microtwin.passes.builder import GraphBuilder, GraphEdit, per_tensor
from microtwin.passes.quantizing.scales import Affine, Recipe, Scales
from microtwin.passes.quantizing.statistics import Statistics
from microtwin.passes.quantizing.weights import round_weights, weight_scales
from microtwin.passes.rewrite import Rewrite
from microtwin.schema import (
    Activation,
    Array,
    Model,
    ModelError,
    Op,
    Quantization,
    Tensor,
    affine,
    dequantize,
    quantize,
)

EQUALIZATION = "MicrotwinEqualization"
"""Metadata with JSON: for each equalised tensor's name, the factor of each of its channels."""


def quantize_graph(statistics: Statistics, recipe: Recipe) -> Rewrite:
    """Return the integer model. An operator that has no integer form stays float."""
    return _Converter(statistics, recipe).run()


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
    def __init__(self, statistics: Statistics, recipe: Recipe) -> None:
        self._statistics, self._recipe = statistics, recipe
        self._graph: Graph = statistics.graph
        self._scales = Scales(statistics, recipe).choose()
        self._edit = GraphEdit(self._graph)
        self._twins: dict[tuple[int, int], Tensor] = {}
        """The integer tensor for each float activation that has been reached."""

    def run(self) -> Rewrite:
        self._edit.store_shapes()
        for node in self._graph.all_nodes:
            if any(tensor.type == "float32" for tensor in (*node.inputs, *node.outputs)):
                with self._edit.editor.subgraphs[node.subgraph].replacing(node.operator):
                    self._convert(node)
        main, recorded = self._edit.editor.main, {}
        for index, factors in self._scales.factors.items():
            tensor = main.tensors[index]
            is_unique = tensor.name and sum(t.name == tensor.name for t in main.tensors) == 1
            name = tensor.name if is_unique else f"{tensor.name}_equalized{index}"
            recorded[main.update(tensor, name=name).name] = [float(f"{x:.5g}") for x in factors]
        if recorded:
            self._edit.editor.metadata[EQUALIZATION] = json.dumps(
                recorded, separators=(",", ":")
            ).encode()
        return self._edit.finish()

    def _convert(self, node: Node) -> None:
        editor, opcode = self._edit.editor.subgraphs[node.subgraph], node.operator.opcode
        if not self._has_integer_form(node):
            self._keep_float(node)
        elif isinstance(node.primitive, Lstm):
            self._lstm(node)
        else:
            outputs = [self._integer(node, tensor, is_written=True) for tensor in node.outputs]
            fixed, wanted = self._scales.fixed_output(node), outputs[:1]
            if fixed and fixed != affine(outputs[0]):
                outputs = [editor.tensor(outputs[0], quantization=per_tensor(*fixed))]
            if opcode in (Op.QUANTIZE, Op.DEQUANTIZE):
                self._requantize(node, self._integer(node, node.input(0)), outputs[0])
            else:
                self._emit(node, outputs)
            if outputs[:1] != wanted:
                editor.add(Op.QUANTIZE, outputs, wanted)
        for tensor in node.outputs if self._has_integer_form(node) else ():
            if self._stays_float(node, tensor):
                editor.add(Op.DEQUANTIZE, [self._twins[node.subgraph, tensor.index]], [tensor])

    def _emit(self, node: Node, outputs: list[Tensor]) -> None:
        editor, opcode = self._edit.editor.subgraphs[node.subgraph], node.operator.opcode
        if isinstance(node.primitive, Weighted) and node.weights and node.weights.is_constant:
            editor.copy(node.operator, self._weighted_operands(node, outputs[0]), outputs)
        elif self._recipe.makes_mean(node):
            inputs = self._integer(node, node.input(0)), editor.constant([1, 2])
            editor.add(Op.MEAN, inputs, outputs, keep_dims=True)
        elif (factor := _as_factor(node)) is not None:
            data, activation = (
                self._integer(node, node.input(0)),
                node.options.get("fused_activation_function", 0),
            )
            inputs = data, data
            if isinstance(factor, np.ndarray):
                form = self._recipe.covering(float(factor.min()), float(factor.max()))
                inputs = data, self._constant(node, factor, form)
            editor.add(Op.MUL, inputs, outputs, fused_activation_function=activation)
        elif self._has_kernel(node):
            operands = [tensor and self._integer(node, tensor) for tensor in node.operands]
            if opcode == Op.PRELU and self._recipe.activations == "int16":
                slopes = np.asarray(node.known(1))
                narrow = Recipe().covering(slopes.min(), slopes.max(), symmetric=True)
                operands[1] = self._constant(node, slopes, narrow, "int8")
            editor.copy(node.operator, operands, outputs)
        else:
            self._look_up(node, outputs[0])

    def _has_kernel(self, node: Node) -> bool:
        """Tell whether microtwin runs it on integers. If TFLM does not, `fix` has a way out."""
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
            is_plain = isinstance(primitive.cell, FloatCell) and primitive.cell.is_plain
            is_stored = all(t.is_constant or t.is_variable for t in node.inputs[1:])
            return (
                is_plain and is_stored and node.options.fused_activation_function == Activation.TANH
            )
        if node.weights:
            return (
                node.weights.is_constant
                and (not node.bias or node.bias.is_constant)
                and isinstance(primitive, Weighted)
            )
        if node.operator.opcode in (Op.QUANTIZE, Op.DEQUANTIZE) or _as_factor(node) is not None:
            return True
        is_function = isinstance(primitive, Map) and len(node.inputs) == 1 and not primitive.failure
        has_table = is_function and {t.type for t in (*node.inputs, *node.outputs)} == {"float32"}
        return self._has_kernel(node) or (has_table and self._recipe.activations == "int8")

    def _stays_float(self, node: Node, tensor: Tensor) -> bool:
        """Tell whether the float tensor is needed beside its integer twin."""
        main = self._graph.model.main
        if tensor.type != "float32" or node.subgraph:
            return False
        users = [*self._graph.readers(0, tensor), *filter(None, [self._graph.writer(0, tensor)])]
        is_port = tensor.index in (*main.inputs, *main.outputs)
        if is_port and self._recipe.float_io:
            return True
        return not all(map(self._has_integer_form, users)) and not is_port

    def _integer(self, node: Node, tensor: Tensor, *, is_written: bool = False) -> Tensor:
        """Return the integer form of an operand. A float one that exists is quantised here."""
        editor, key = self._edit.editor.subgraphs[node.subgraph], (node.subgraph, tensor.index)
        if tensor.type != "float32":
            return tensor
        if (values := tensor.values()) is not None:
            return self._constant(node, values, self._scales.of(node, tensor))
        if key not in self._twins:
            form = {
                "type": self._recipe.activations,
                "quantization": per_tensor(*self._scales.of(node, tensor)),
            }
            if not self._stays_float(node, tensor):
                self._twins[key] = editor.update(tensor, **form)
            else:
                self._twins[key] = editor.tensor(tensor, **form)
                if not is_written:
                    editor.add(Op.QUANTIZE, [tensor], [self._twins[key]])
        return self._twins[key]

    def _constant(self, node: Node, values: Array, form: Affine, type: str = "") -> Tensor:
        like = Tensor(0, "", values.shape, type or self._recipe.activations, per_tensor(*form))
        editor = self._edit.editor.subgraphs[node.subgraph]
        return editor.constant(np.asarray(quantize(values, like)), like.quantization)

    def _requantize(self, node: Node, source: Tensor, target: Tensor) -> None:
        is_same = (source.type, affine(source)) == (target.type, affine(target))
        if not (is_same and self._edit.forward(node.subgraph, source, target)):
            self._edit.editor.subgraphs[node.subgraph].add(Op.QUANTIZE, [source], [target])

    def _keep_float(self, node: Node) -> None:
        """Leave an operator as it is. Only the model's inputs and outputs need converting."""
        editor, main = self._edit.editor.subgraphs[node.subgraph], self._graph.model.main
        ports = () if self._recipe.float_io or node.subgraph else (*main.inputs, *main.outputs)
        stand_ins = {
            t.index: editor.tensor(t)
            for t in (*node.inputs, *node.outputs)
            if t.type == "float32" and t.index in ports and not t.is_constant
        }
        for tensor in (t for t in node.inputs if t.index in stand_ins):
            editor.add(Op.DEQUANTIZE, [self._integer(node, tensor)], [stand_ins[tensor.index]])
        inputs, outputs = (
            [stand_ins.get(i, i) for i in side]
            for side in (node.operator.inputs, node.operator.outputs)
        )
        editor.copy(node.operator, inputs, outputs)
        for tensor in (t for t in node.outputs if t.index in stand_ins):
            editor.add(Op.QUANTIZE, [stand_ins[tensor.index]], [self._integer(node, tensor)])

    def _look_up(self, node: Node, output: Tensor) -> None:
        source = self._integer(node, node.input(0))
        reals = dequantize(every_value(source.dtype), source).astype(np.float32)
        with np.errstate(all="ignore"):
            table = np.nan_to_num(Evaluator(node.primitive_as(Map).expression)(reals))
        builder = GraphBuilder(self._edit, node)
        result = builder.looked_up(source, quantize(table, output), output)
        for call in builder.calls:
            results = [output] if call.result is result else call.results
            self._edit.editor.subgraphs[node.subgraph].add(call.opcode, call.operands, results)

    def _weighted_operands(self, node: Node, output: Tensor) -> list[Tensor | None]:
        total, roles, recipe = node.weighted_sum, node.roles, self._recipe
        assert total.weights is not None and total.bias is not None and roles.weights and roles.bias
        position, axis, is_wide = (
            node.data_positions[0],
            total.channel_axis,
            recipe.activations == "int16",
        )
        data = self._integer(node, node.input(position))
        filters = total.weights.swapaxes(0, axis).astype(np.float64)
        groups, (input_scale, _) = getattr(node.primitive, "groups", 1), affine(data)
        outward = self._scales.factors.get(node.output.index, np.ones(len(filters)))
        inward = self._scales.factors.get(
            node.input(position).index, np.ones(groups * filters.shape[-1])
        )
        inward = np.tile(inward.reshape(groups, 1, -1), filters[0].size // filters.shape[-1])
        weights = (filters.reshape(len(filters), -1) * outward[:, None]).reshape(
            groups, -1, filters[0].size
        ) / inward
        bias = total.bias * outward
        scales = weight_scales(
            weights.reshape(len(bias), -1),
            bias,
            input_scale,
            affine(output)[0],
            46 if is_wide else 32,
        )
        if node.operator.opcode == Op.FULLY_CONNECTED and not recipe.dense_per_channel:
            scales = scales.max(keepdims=True)
        units = np.broadcast_to(scales, bias.shape).reshape(groups, -1, 1)
        moments = self._statistics.moments.get(node.operator.index) if recipe.is_tuned else None
        mean, covariance = moments.result() if moments else (np.zeros_like(inward[:, 0]), None)
        if covariance is not None:
            covariance = covariance * inward * inward.swapaxes(1, 2)
        steps = round_weights(weights / units, covariance)
        bias = bias + ((weights - steps * units) * mean[:, None] * inward).sum(2).ravel()
        stored = np.ascontiguousarray(steps.reshape(filters.shape).swapaxes(0, axis), np.int8)
        operands = dict(enumerate(node.operands)) | {
            position: data,
            roles.weights: self._symmetric(node, stored, scales, axis),
            roles.bias: self._bias(node, bias, scales * np.float32(input_scale)),
        }
        return [operands.get(index) for index in range(max(operands) + 1)]

    def _symmetric(self, node: Node, stored: Array, scales: Array, axis: int = 0) -> Tensor:
        quantization = Quantization(
            scales.astype(np.float32), np.zeros(len(scales), np.int64), axis
        )
        return self._edit.editor.subgraphs[node.subgraph].constant(stored, quantization)

    def _bias(self, node: Node, bias: Array, scales: Array) -> Tensor:
        dtype, limit = (
            (np.int64, 2**47) if self._recipe.activations == "int16" else (np.int32, 2**31)
        )
        return self._symmetric(
            node, np.rint(bias / scales).clip(-limit, limit - 1).astype(dtype), scales
        )

    def _lstm(self, node: Node) -> None:
        """Each gate's weights have one scale, and the cell is int16 with a power of two."""
        editor, operands = self._edit.editor.subgraphs[node.subgraph], list(node.operands)
        operands[0] = data = self._integer(node, node.input(0))
        output = self._integer(node, node.output, is_written=True)
        for inward, recurrent, bias in zip(
            Lstm.INPUT_WEIGHTS, Lstm.RECURRENT_WEIGHTS, Lstm.BIASES, strict=True
        ):
            for position, source in ((recurrent, output), (inward, data)):
                weights, offsets = np.asarray(node.known(position)), np.asarray(node.known(bias))
                scale = weight_scales(weights, offsets, affine(source)[0], 2**-12, 32).max(
                    keepdims=True
                )
                operands[position] = self._symmetric(
                    node, round_weights(weights / scale).astype(np.int8), scale
                )
            operands[bias] = self._bias(node, offsets, scale * np.float32(affine(data)[0]))
        hidden, cell = node.input(Lstm.HIDDEN), node.input(Lstm.CELL)
        editor.update(hidden, type=output.type, quantization=output.quantization)
        bits = np.ceil(np.log2(max(np.abs(self._statistics.ranges[cell.index]).max(), 1)))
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
