"""The repairs, each tied to the findings that it removes, in the order in which they are tried."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from microtwin.devices import NOT_REGISTERED, Operators, operator_names
from microtwin.interpreter import Cause, Finding
from microtwin.passes.builder import Rule
from microtwin.passes.folding import folded_outputs
from microtwin.passes.inlining import inline_composite
from microtwin.passes.repair import (
    conversions,
    dilation,
    elementwise,
    indices,
    layers,
    movement,
    storage,
)
from microtwin.passes.repair.editing import ModelRule, RepairEdit
from microtwin.schema import Op, UsageError


class Fidelity(StrEnum):
    """How a repaired model's outputs compare with the original's."""

    EXACT = "exact"
    """Integers are equal to the last bit, and floats within tolerance."""
    CORRECTED = "corrected"
    """They are what the original means, which neither TFLM nor microtwin computed from it."""
    INEXACT = "inexact"


@dataclass(frozen=True, slots=True)
class Repair:
    """A rewrite, and the findings that it is offered. An empty filter matches any finding."""

    name: str
    description: str
    rule: Rule | ModelRule
    fidelity: Fidelity = Fidelity.EXACT
    operators: Operators = ()
    defects: str = ""
    """The ids of the findings, with spaces between them."""
    causes: Collection[Cause] = ()
    blockers_only: bool = False
    stores_shapes: bool = True

    def apply(self, edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
        if isinstance(self.rule, ModelRule):
            return self.rule.apply(edit, findings)
        return [f for f in findings if (node := edit.node_of(f)) and edit.rewrite(node, self.rule)]

    def addresses(self, finding: Finding) -> bool:
        if self.fidelity == (Fidelity.EXACT if finding.reproduced else Fidelity.CORRECTED):
            return False  # An exact repair would keep the quirk, and a correction needs one.
        found = finding.location.opcode, finding.defect, finding.cause
        wanted = operator_names(self.operators), self.defects.split(), self.causes
        matches = all(not names or name in names for name, names in zip(found, wanted, strict=True))
        return matches and (finding.blocks or not self.blockers_only)


_CORRECTED, _INEXACT = Fidelity.CORRECTED, Fidelity.INEXACT
_NO_KERNEL = Cause.TYPES, Cause.UINT8
_ABSENT = f"missing-int16 {NOT_REGISTERED}"
_ROUNDING = (
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED, Op.AVERAGE_POOL_2D),
    *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MEAN, Op.SOFTMAX),
)
"""The uint8 operators for which a table or another type is no way out."""

# fmt: off
STORE_SHAPES = Repair("shapes", "stored the inferred shapes", storage.store_shapes,
           causes=[Cause.SHAPE])
SPARE_TENSOR = Repair(
    "spare-tensor", "added an unused tensor, which moves the options that a layer overwrites",
    storage.add_spare_tensor, defects="operator-data-spill")

REPAIRS = (
    # How the file is stored.
    Repair("dense-weights", "stored sparse weights whole",
           storage.store_dense, causes=[Cause.ENCODING, Cause.OPERATOR]),
    Repair("inside-bytes", "moved weights and options into the flatbuffer",
           storage.store_inside, defects="outside-bytes"),
    Repair("placeholders", "dropped the stored bytes of tensors that are written",
           storage.drop_placeholders, defects="placeholder-bytes"),
    Repair("zero-points", "stored a zero point beside each scale",
           storage.store_zero_points, defects="missing-zero-points"),
    Repair("spare-input", "left absent inputs out of an operator's list",
           storage.drop_absent_inputs, defects="spare-input"),
    Repair("lstm-inputs", "listed all 24 inputs of an LSTM",
           storage.list_lstm_inputs, operators=Op.UNIDIRECTIONAL_SEQUENCE_LSTM),
    Repair("plan", "dropped an offline plan that is unsafe here",
           storage.drop_plan, causes=[Cause.PLAN]),
    Repair("inline", "replaced a composite by its own decomposition",
           inline_composite, operators=Op.STABLEHLO_COMPOSITE),

    # What TFLM computes otherwise than the model means. These come before anything is folded.
    Repair("relu6", "rescaled with a RELU before clamping at 6",
           elementwise.rescale_relu6, _CORRECTED, defects="relu6-rescales"),
    Repair("ignored-activation", "made an activation that TFLM ignores a layer of its own",
           elementwise.separate_activation, _CORRECTED, (Op.ADD, Op.SVDF), blockers_only=True),

    # Shapes and constants. A hybrid layer quantises each batch by its own range, so it must be
    # float before `dilation` merges its batches; the stale shapes stay, as they call for that.
    Repair("hybrid", "stored dynamic-range weights as float32",
           conversions.dequantize_weights, _INEXACT, causes=[Cause.HYBRID], stores_shapes=False),
    Repair("dilation", "made one dilated convolution of SPACE_TO_BATCH_ND and its layer",
           dilation.fuse_dilation, operators=Op.SPACE_TO_BATCH_ND),
    Repair("shape-arithmetic", "replaced arithmetic on shapes by its results",
           storage.fold_shape_arithmetic),
    STORE_SHAPES,
    Repair("float16", "stored float16 weights as float32",
           folded_outputs, causes=[Cause.FLOAT16]),
    Repair("constants", "stored the result of an operator on constants", folded_outputs),
    Repair("int32-indices", "stored int64 axes and indices as int32",
           indices.narrow_constants, causes=[*_NO_KERNEL, Cause.OPERATOR]),
    Repair("int32-indices", "computed int64 indices as int32",
           indices.narrow_activations, causes=[*_NO_KERNEL, Cause.OPERATOR]),
    Repair("unroll", "unrolled a loop of constant length", storage.unroll_loops,
           causes=[Cause.SHAPE, Cause.RESOLVER], blockers_only=True),

    # Types that TFLM lacks.
    Repair("float-inputs", "dequantised the inputs", elementwise.dequantize_inputs,
           operators="TFLite_Detection_PostProcess", causes=_NO_KERNEL),
    Repair("uint8", "converted legacy uint8 to int8", conversions.convert_uint8, _INEXACT,
           _ROUNDING, causes=[Cause.UINT8]),
    Repair("wide-bias", "stored the int32 bias of an int16 layer as int64",
           conversions.widen_biases, _INEXACT, defects="narrow-bias dense-narrow-bias "
           "conv-narrow-bias"),
    Repair("symmetric-weights", "requantised weights that have a zero point",
           conversions.center_weights, _INEXACT, defects="weight-zero-point"),

    # Operators and options that TFLM lacks.
    Repair("tile", "replaced TILE by a broadcast, a resize or a concatenation",
           movement.replace_tile, operators=Op.TILE),
    Repair("concatenation", "concatenated in several steps",
           movement.concatenate_in_steps, operators=Op.CONCATENATION),
    Repair("plain-slice", "gave a slice a start and an end for every axis",
           movement.slice_plainly, operators=Op.STRIDED_SLICE),
    Repair("strided-slice", "used STRIDED_SLICE",
           movement.slice_with_strides, operators=Op.SLICE, defects=NOT_REGISTERED),
    Repair("transpose", "transposed at rank 4 or less",
           movement.transpose_in_steps, operators=Op.TRANSPOSE),
    Repair("pad-rank", "padded one axis at a time",
           movement.pad_in_steps, operators=(Op.PAD, Op.PADV2)),
    Repair("batch-padding", "padded with a PAD before SPACE_TO_BATCH_ND",
           movement.pad_before_batching, defects="batch-padding"),
    Repair("reverse", "reversed one axis at a time",
           movement.reverse_in_steps, operators=Op.REVERSE_V2),
    Repair("scalar-fill", "gave FILL a scalar", movement.use_scalar_fill, operators=Op.FILL),
    Repair("broadcast", "used the builtin BROADCAST_TO",
           movement.use_builtin_broadcast, operators="BroadcastTo"),
    Repair("reshape", "used RESHAPE", movement.reshape_instead,
           operators=(Op.EXPAND_DIMS, Op.SQUEEZE), blockers_only=True),
    Repair("unpack", "replaced UNPACK by slices",
           movement.unpack_by_slices, operators=Op.UNPACK, defects=_ABSENT),
    Repair("pack", "replaced PACK by a concatenation",
           movement.pack_by_concatenation, operators=Op.PACK, defects=_ABSENT),
    Repair("other-type", "moved the values as a type that TFLM has",
           movement.move_as_another_type, causes=_NO_KERNEL),
    Repair("other-type", "moved the values as a type that TFLM has",
           movement.move_as_another_type, defects="missing-int16 missing-bool"),
    Repair("uint8-cast", "cast uint8 with a DEQUANTIZE",
           elementwise.cast_from_uint8, operators=Op.CAST),
    Repair("table", "replaced an 8-bit operator by a table of its 256 results",
           elementwise.look_up_in_table),
    Repair("select", "used SELECT_V2", elementwise.select_by_broadcast, operators=Op.SELECT),
    Repair("select", "selected int32 values by multiplying with the condition",
           elementwise.select_by_arithmetic, operators=Op.SELECT_V2),
    Repair("any", "used REDUCE_ALL", elementwise.any_by_all, operators=Op.REDUCE_ANY),
    Repair("definition", "spelt out a float operator by its definition", elementwise.spell_out,
           operators=(Op.GELU, Op.INSTANCE_NORM, Op.POW, Op.RELU_0_TO_1, Op.RELU_N1_TO_1,
                      Op.RMS_NORM)),
    Repair("gelu", "used the tanh form of GELU", elementwise.approximate_gelu, _INEXACT, Op.GELU),
    Repair("zero-bias", "gave a layer a bias of zeros", layers.add_zero_bias,
           defects="conv-no-bias conv-no-bias-int16 dense-no-bias-int16 depthwise-no-bias "
           "absent-bias svdf-no-bias transposed-no-bias"),
    Repair("multiplier", "corrected the depth multiplier",
           layers.correct_multiplier, operators=Op.DEPTHWISE_CONV_2D),
    Repair("unshuffle", "stored shuffled weights plainly",
           layers.unshuffle_weights, operators=Op.FULLY_CONNECTED),
    Repair("int8-weights", "stored int4 weights as int8", layers.widen_int4_weights,
           operators=(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED)),
    Repair("matrix-batches", "merged the batch axes of a matrix product",
           layers.merge_matrix_batches, operators=Op.BATCH_MATMUL),

    # The defects of kernel libraries.
    Repair("dense-as-convolution", "made a convolution of a dense layer",
           layers.dense_as_convolution,
           defects="dense-per-channel dense-per-channel-int16 dense-depth"),
    Repair("dense-depth", "padded a dense layer's depth to a multiple of 8",
           layers.fill_dense_depth, defects="dense-rows"),
    Repair("groups", "gave each group a convolution of its own",
           layers.convolve_each_group, defects="conv-grouped"),
    Repair("samples", "gave each sample of the batch a layer of its own",
           layers.convolve_each_sample, defects="depthwise-batch pool-batch"),
    Repair("depthwise-as-convolution", "made a convolution of a depthwise layer on one channel",
           layers.depthwise_as_convolution, defects="depthwise-one-channel-row"),
    Repair("explicit-padding", "padded with a PAD, and made the layer VALID", layers.pad_explicitly,
           defects="conv-uneven conv-small-window depthwise-one-axis-padded "
           "depthwise-large-padded"),
    Repair("whole-row", "made a strided convolution use its whole row, with no padding",
           layers.use_whole_row, defects="conv-strided-row"),
    Repair("input-channels", "padded a layer's input channels to a multiple of 8",
           layers.fill_input_channels, defects="conv-pointwise-channels"),
    Repair("odd-multiplier", "raised a depthwise multiplier by one, and sliced the surplus off",
           layers.raise_multiplier, defects="depthwise-multiplier"),
    Repair("stripes", "ran a large depthwise layer in tiles of rows",
           layers.convolve_in_tiles, defects="depthwise-large-unpadded"),
    Repair("pool-channels", "pooled with one more channel, and sliced it off",
           layers.pool_one_more_channel, defects="average-pool-oblong"),
    Repair("merge-axes", "reshaped to rank 4 around an element-wise operator",
           elementwise.merge_axes, defects="minmax-rank broadcast-rank rank-6"),
    Repair("pad-at-rank-4", "reshaped to rank 4 around a PAD",
           movement.pad_at_rank_4, defects="pad-rank"),
    Repair("gather-pixels", "picked a resize's rows and columns with GATHER",
           movement.resize_by_gathering, defects="nearest-half-pixel"),
    Repair("softmax-rows", "reshaped to two axes around SOFTMAX",
           elementwise.softmax_by_rows, defects="softmax-axis"),
    Repair("whole-vectors", "gave MUL aligned operands of a multiple of 8 elements",
           elementwise.multiply_whole_vectors, defects="mul-remainder"),
    Repair("transposed-valid", "ran a TRANSPOSE_CONV with VALID padding, and cropped the result",
           layers.transpose_convolve_valid, defects="transposed-shape transposed-overrun"),
    Repair("own-activation", "made a fused activation a layer of its own",
           elementwise.separate_activation, defects="transposed-activation"),
    Repair("own-transpose", "transposed the left matrix with a layer of its own",
           layers.transpose_left_matrix, defects="matmul-adjoint"),

    # What no better repair took.
    Repair("int32", "made every int64 tensor int32, inputs and outputs included",
           indices.narrow_everything, _INEXACT, causes=[*_NO_KERNEL, Cause.OPERATOR]),
    Repair("uint8", "converted legacy uint8 to int8",
           conversions.convert_uint8, _INEXACT, causes=[Cause.UINT8]),
    Repair("float", "computed a quantised layer in float32", conversions.compute_in_float, _INEXACT,
           causes=[Cause.OPERATOR, Cause.TYPES, Cause.OPTIONS], blockers_only=True),
    Repair("float", "computed a quantised layer in float32", conversions.compute_in_float, _INEXACT,
           defects="missing-int16 missing-quantised"),
    SPARE_TENSOR,  # Any later change to the tensors would undo it.
)
# fmt: on


def allowed_repairs(inexact: bool, skip: Collection[str] = ()) -> list[Repair]:
    names = sorted({repair.name for repair in REPAIRS} - {STORE_SHAPES.name})
    for name in set(skip).difference(names):
        fix = f"Use any of: {', '.join(names)}"
        raise UsageError(f"there is no repair {name!r} to skip", fix=fix)
    return [r for r in REPAIRS if r.name not in skip and (inexact or r.fidelity != _INEXACT)]
