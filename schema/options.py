"""Builtin options, under the schema's field names."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from microtwin.schema.flatbuffer import StoredTable
from microtwin.schema.opcodes import Op


class Padding(IntEnum):
    """A window's padding, as the schema numbers it."""

    SAME = 0
    VALID = 1


class Activation(IntEnum):
    """A fused activation, as the schema numbers them."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


class Options(Mapping[str, Any]):
    """An operator's options, by attribute or by key. Enumerations are plain, unchecked integers."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Options({self._fields})"


_ACTIVATION = "fused_activation_function:b"
_STRIDES = "padding:b stride_w:i stride_h:i"
_DILATIONS = "dilation_w_factor:i=1 dilation_h_factor:i=1"
_ASYMMETRIC = "asymmetric_quantize_inputs:?"
_POOL = (5, f"{_STRIDES} filter_width:i filter_height:i {_ACTIVATION}")
_REDUCER = (27, "keep_dims:?")
_WITHOUT_A_TABLE: dict[int, dict[str, Any]] = {Op.MIRROR_PAD: {"mode": 1}}
"""Where the runtimes then take another value than the schema's default."""

# opcode: (tag in the options union, fields in slot order). A field is name:type or
# name:type=default, the type being a `struct` code, "ints" or "text". "_" is a deprecated slot.
_LAYOUTS: dict[int, tuple[int, str]] = {
    Op.ADD: (11, f"{_ACTIVATION} pot_scale_int16:?=1"),
    Op.ARG_MAX: (40, "output_type:b"),
    Op.ARG_MIN: (57, "output_type:b"),
    Op.AVERAGE_POOL_2D: _POOL,
    Op.BATCH_MATMUL: (101, f"adj_x:? adj_y:? {_ASYMMETRIC}"),
    Op.CALL_ONCE: (103, "init_subgraph_index:i"),
    Op.CONCATENATION: (10, f"axis:i {_ACTIVATION}"),
    Op.CONV_2D: (1, f"{_STRIDES} {_ACTIVATION} {_DILATIONS} quantized_bias_type:b"),
    Op.CUMSUM: (102, "exclusive:? reverse:?"),
    Op.DEPTH_TO_SPACE: (94, "block_size:i"),
    Op.DEPTHWISE_CONV_2D: (2, f"{_STRIDES} depth_multiplier:i {_ACTIVATION} {_DILATIONS}"),
    Op.DIV: (29, _ACTIVATION),
    Op.FULLY_CONNECTED: (
        8,
        f"{_ACTIVATION} weights_format:b keep_num_dims:? {_ASYMMETRIC} quantized_bias_type:b",
    ),
    Op.GATHER: (23, "axis:i batch_dims:i"),
    Op.GELU: (116, "approximate:?"),
    Op.GRU: (251, f"{_ACTIVATION} return_sequences:? time_major:?"),
    Op.IF: (92, "then_subgraph_index:i else_subgraph_index:i"),
    Op.INSTANCE_NORM: (254, f"epsilon:f {_ACTIVATION}"),
    Op.L2_NORMALIZATION: (12, _ACTIVATION),
    Op.L2_POOL_2D: _POOL,
    Op.LEAKY_RELU: (75, "alpha:f"),
    Op.MAX_POOL_2D: _POOL,
    Op.MEAN: _REDUCER,
    Op.MIRROR_PAD: (77, "mode:b"),
    Op.MUL: (21, _ACTIVATION),
    Op.PACK: (59, "values_count:i axis:i"),
    Op.REDUCE_ALL: _REDUCER,
    Op.REDUCE_ANY: _REDUCER,
    Op.REDUCE_MAX: _REDUCER,
    Op.REDUCE_MIN: _REDUCER,
    Op.REDUCE_PROD: _REDUCER,
    Op.RESHAPE: (17, "new_shape:ints"),
    Op.RESIZE_BILINEAR: (15, "_ _ align_corners:? half_pixel_centers:?"),
    Op.RESIZE_NEAREST_NEIGHBOR: (74, "align_corners:? half_pixel_centers:?"),
    Op.RMS_NORM: (250, "epsilon:f"),
    Op.ROPE: (249, "mode:i"),
    Op.SOFTMAX: (9, "beta:f"),
    Op.SPACE_TO_DEPTH: (19, "block_size:i"),
    Op.SPLIT: (35, "num_splits:i"),
    Op.SPLIT_V: (79, "num_splits:i"),
    Op.SQUEEZE: (30, "squeeze_dims:ints"),
    # This one lies in the second union, which is read but never edited.
    Op.STABLEHLO_COMPOSITE: (0, "name:text decomposition_subgraph_index:i"),
    Op.STRIDED_SLICE: (
        32,
        "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?",
    ),
    Op.SUB: (28, f"{_ACTIVATION} pot_scale_int16:?=1"),
    Op.SUM: _REDUCER,
    Op.SVDF: (6, f"rank:i {_ACTIVATION} {_ASYMMETRIC}"),
    Op.TRANSPOSE_CONV: (49, f"{_STRIDES} {_ACTIVATION} quantized_bias_type:b"),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: (
        71,
        f"{_ACTIVATION} cell_clip:f proj_clip:f time_major:? {_ASYMMETRIC} "
        "diagonal_recurrent_tensors:?",
    ),
    Op.UNPACK: (64, "num:i axis:i"),
    Op.VAR_HANDLE: (111, "container:text shared_name:text"),
    Op.WHILE: (93, "cond_subgraph_index:i body_subgraph_index:i"),
}


class OptionField(NamedTuple):
    slot: int
    name: str
    kind: str
    default: Any


@cache
def option_layout(opcode: int) -> tuple[int, tuple[OptionField, ...]]:
    """Return an operator's tag in the options union, or 0, and the fields that we read."""
    tag, layout = _LAYOUTS.get(opcode, (0, ""))
    fields = []
    for slot, field in enumerate(layout.split()):
        name, _, declaration = field.partition(":")
        kind, _, number = declaration.partition("=")
        if kind:
            default = {"ints": (), "text": ""}.get(kind, int(number or 0))
            fields.append(OptionField(slot, name, kind, default))
    return tag, tuple(fields)


def make_options(opcode: int, values: Mapping[str, Any]) -> Options:
    """Return options with these values, and the schema's defaults for the rest."""
    defaults = {field.name: field.default for field in option_layout(opcode)[1]}
    assert values.keys() <= defaults.keys(), f"{Op(opcode).name} has only {list(defaults)}"
    return Options({**defaults, **values})


def read_options(opcode: int, tag: int, table: StoredTable | None) -> Options:
    """Read an operator's options. As in TFLM, absent ones or another's give the defaults."""
    expected_tag, fields = option_layout(opcode)
    if tag != expected_tag or table is None:
        return make_options(opcode, _WITHOUT_A_TABLE.get(opcode, {}))
    return Options({field.name: _read_field(table, field) for field in fields})


def _read_field(table: StoredTable, field: OptionField) -> Any:
    if field.kind == "ints":
        return table.integers(field.slot)
    if field.kind == "text":
        return table.string(field.slot)
    return table.scalar(field.slot, field.kind, field.default)
