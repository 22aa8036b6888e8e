"""Builds model files through Circle's generated object API, independently of our reader."""

import importlib
from dataclasses import dataclass

import flatbuffers
import numpy as np
from circle_schema.v0_10.circle.BuiltinOperator import BuiltinOperator
from circle_schema.v0_10.circle.BuiltinOptions import BuiltinOptions
from circle_schema.v0_10.circle.TensorType import TensorType
from flatbuffers import flexbuffers

_OPTION_TABLES = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY",
    "L2NormOptions": "L2_NORMALIZATION",
}
_CIRCLE_NAMES = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}


def table(name, /, **fields):
    """An object of the generated API, with its fields given in the schema's snake case."""
    made = getattr(importlib.import_module(f"circle_schema.v0_10.circle.{name}"), name + "T")()
    for field, value in fields.items():
        first, *rest = _CIRCLE_NAMES.get(field, field).split("_")
        attribute = first + "".join(word.capitalize() for word in rest)
        assert hasattr(made, attribute), f"{name} has no {field}"
        setattr(made, attribute, value)
    return made


def options_table(operator):
    for name, operators in _OPTION_TABLES.items():
        if operator in operators.split():
            return name
    wanted = operator.replace("_", "").lower() + "options"
    return next(name for name in vars(BuiltinOptions) if name.lower() == wanted)


def numpy_type(name):
    return np.dtype({"int4": "int8", "resource": "int32"}.get(name, name))


def random_values(rng, shape, type):
    """Over the whole range of small integer types, with the extremes over-represented."""
    dtype = numpy_type(type)
    if dtype.kind == "f":
        return np.asarray(rng.normal(0, 2, shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    low, high = (-8, 7) if type == "int4" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if dtype.itemsize > 2:
        low, high = max(low, -10_000), 10_000
    values = rng.integers(low, high + 1, shape)
    return np.asarray(
        np.where(rng.random(shape) < 0.05, rng.choice([low, high], shape), values), dtype
    )


@dataclass
class TensorRef:
    index: int
    shape: tuple
    type: str
    scale: object = None
    zero_point: object = 0


class Builder:
    """One subgraph. `subgraph()` gives a builder for another subgraph of the same model."""

    def __init__(self, seed=0, parent=None):
        self.rng = parent.rng if parent else np.random.default_rng(seed)
        self.model = (
            parent.model
            if parent
            else table(
                "Model",
                version=3,
                operator_codes=[],
                subgraphs=[],
                buffers=[table("Buffer")],
                metadata=[],
            )
        )
        self.index = len(self.model.subgraphs)
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        self._samplers = []

    def subgraph(self):
        return Builder(parent=self)

    def tensor(self, shape, type="float32", scale=None, zero_point=0, axis=0, name=None, **fields):
        """An intermediate tensor. `fields` are the schema's, such as is_variable."""
        index = len(self.graph.tensors)
        shape = tuple(int(extent) for extent in shape)
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            fields["quantization"] = table(
                "QuantizationParameters",
                scale=scales,
                zero_point=np.broadcast_to(zero_point, scales.shape).astype(np.int64),
                quantized_dimension=axis,
            )
        code = getattr(TensorType, type.upper())
        self.graph.tensors.append(
            table("Tensor", shape=list(shape), type=code, name=name or f"t{index}", **fields)
        )
        return TensorRef(index, shape, type, scale, zero_point)

    def input(self, shape, type="float32", *quantization, values=None, **fields):
        """`values` is an array, or a function of the generator that draws one."""
        tensor = self.tensor(shape, type, *quantization, **fields)
        self.graph.inputs.append(tensor.index)

        def sample(rng):
            if values is None:
                return random_values(rng, tensor.shape, type)
            drawn = values(rng) if callable(values) else values
            return np.asarray(drawn).astype(numpy_type(type)).reshape(tensor.shape)

        self._samplers.append(sample)
        return tensor

    def output(self, *arguments, **fields):
        tensor = self.tensor(*arguments, **fields)
        self.graph.outputs.append(tensor.index)
        return tensor

    def constant(self, values, type=None, *quantization, **fields):
        values = np.asarray(values, numpy_type(type) if type else None)
        stored = values.reshape(-1)
        if type == "int4":
            nibbles = np.append(stored, [0] * (stored.size % 2)).astype(np.uint8) & 15
            stored = nibbles[0::2] | nibbles[1::2] << 4
        buffer = self.buffer(stored.tobytes())
        return self.tensor(
            values.shape, type or values.dtype.name, *quantization, buffer=buffer, **fields
        )

    def random_constant(self, shape, type="float32", *quantization, **fields):
        return self.constant(random_values(self.rng, shape, type), type, *quantization, **fields)

    def buffer(self, data):
        self.model.buffers.append(table("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def metadata(self, name, data):
        self.model.metadata.append(table("Metadata", name=name, buffer=self.buffer(data)))

    def op(self, name, inputs, outputs, **options):
        """A builtin operator. None stands for an absent input."""
        code = getattr(BuiltinOperator, name)
        operator = self._operator(code, None, inputs, outputs)
        if options:
            kind = options_table(name)
            operator.builtinOptionsType = getattr(BuiltinOptions, kind)
            operator.builtinOptions = table(kind, **options)
        return operator

    def custom(self, name, inputs, outputs, raw=None, **attributes):
        operator = self._operator(BuiltinOperator.CUSTOM, name, inputs, outputs)
        data = bytes(flexbuffers.Dumps(attributes)) if attributes else raw
        operator.customOptions = list(data) if data else None
        return operator

    def _operator(self, code, custom_code, inputs, outputs):
        codes = self.model.operatorCodes
        known = [(entry.builtinCode, entry.customCode) for entry in codes]
        if (code, custom_code) not in known:
            known.append((code, custom_code))
            codes.append(
                table(
                    "OperatorCode",
                    builtin_code=code,
                    deprecated_builtin_code=min(code, 127),
                    custom_code=custom_code,
                )
            )
        operator = table(
            "Operator",
            opcode_index=known.index((code, custom_code)),
            inputs=[-1 if tensor is None else tensor.index for tensor in inputs],
            outputs=[tensor.index for tensor in outputs],
        )
        self.graph.operators.append(operator)
        return operator

    def sample(self):
        """One array for each input."""
        return [sample(self.rng) for sample in self._samplers]

    def build(self, identifier=b"TFL3"):
        packer = flatbuffers.Builder(1024)
        packer.Finish(self.model.Pack(packer), identifier)
        return bytes(packer.Output())

    # Drawing test parameters.

    def integer(self, low, high):
        """From low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def shape(self, rank, largest=6):
        return tuple(self.integer(1, largest) for _ in range(rank))

    def scale(self, low=1e-3, high=0.5):
        """Log-uniform, and now and then a power of two, which makes rounding ties common."""
        drawn = np.exp(self.rng.uniform(np.log(low), np.log(high)))
        power = 2.0 ** np.round(np.log2(drawn))
        return float(
            np.float32(power if self.rng.random() < 0.25 and low <= power <= high else drawn)
        )

    def zero_point(self, type):
        if type not in ("int8", "uint8"):
            return 0
        bounds = np.iinfo(type)
        return self.choice(
            bounds.min, bounds.max, *(self.integer(bounds.min, bounds.max) for _ in range(6))
        )

    def quantization(self, type, low=1e-3, high=0.5):
        """(scale, zero point) to splat into `input` or `output`; () for a type that has none."""
        return (
            (self.scale(low, high), self.zero_point(type))
            if type in ("int8", "uint8", "int16")
            else ()
        )
