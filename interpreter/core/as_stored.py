"""Where TFLM goes wrong by trusting the file. It infers no shape, and reads only the flatbuffer."""

from collections.abc import Iterator, Set
from functools import partial

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause, Finding, Verdict
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.traits import Trait
from microtwin.schema import ABSENT, Model, Op, Shape, Subgraph, Tensor, squeezed

# What TFLM's kernels do with stored shapes and spare inputs, beyond what their traits imply.
_COMPARES_SHAPES = {Op.CEIL, Op.EXP, Op.ROUND, Op.PRELU, Op.SELECT_V2}
"""The element-wise kernels that neither just count their elements nor broadcast to the output."""
_COUNTS_ELEMENTS = {Op.ADD_N, Op.FULLY_CONNECTED, Op.RESHAPE}
"""Like element-wise kernels of one input, these ignore the axes of length 1 of all operands."""
_COUNTS_OUTPUT_ELEMENTS = {
    *(Op.BATCH_MATMUL, Op.DYNAMIC_UPDATE_SLICE, Op.GATHER, Op.GATHER_ND, Op.REVERSE_V2, Op.SHAPE),
    *(Op.SLICE, Op.UNPACK, "TFLM_DECODE", "TFLite_Detection_PostProcess"),
}
"""Like reductions, these ignore those of their outputs."""
_INFERS_SHAPE = {Op.DEPTH_TO_SPACE, Op.GATHER, Op.GATHER_ND, Op.L2_POOL_2D, Op.SPACE_TO_DEPTH}
"""These overwrite the stored extents, as RESHAPE does a -1, but firmware is told the old size."""
_IGNORES_SPARE_INPUTS = {
    *(Op.ADD, Op.ARG_MAX, Op.ARG_MIN, Op.AVERAGE_POOL_2D, Op.DIV, Op.EQUAL, Op.FILL, Op.FLOOR),
    *(Op.FULLY_CONNECTED, Op.GREATER, Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.LOGICAL_AND),
    *(Op.LOGICAL_OR, Op.LOGISTIC, Op.MAXIMUM, Op.MAX_POOL_2D, Op.MINIMUM, Op.MIRROR_PAD, Op.NEG),
    *(Op.NOT_EQUAL, Op.PRELU, Op.RELU, Op.RELU6, Op.SPLIT, Op.SUB, Op.UNPACK),
    *(Op.READ_VARIABLE, Op.VAR_HANDLE),
}
_IGNORES_SCALES = {
    *(Op.ARG_MAX, Op.ARG_MIN, Op.ASSIGN_VARIABLE, Op.L2_NORMALIZATION, Op.MAXIMUM, Op.MINIMUM),
    *(Op.READ_VARIABLE, Op.RESIZE_BILINEAR, Op.SELECT_V2, Op.SHAPE, Op.ZEROS_LIKE),
    *("CIRCULAR_BUFFER", "TFLM_DECODE"),
}
_WRITES_LEADING_AXES = {
    *(Op.AVERAGE_POOL_2D, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.EMBEDDING_LOOKUP, Op.MAX_POOL_2D),
    *(Op.L2_NORMALIZATION, Op.MIRROR_PAD, Op.SOFTMAX, Op.SPLIT, Op.SPLIT_V, Op.SQUEEZE),
    *(Op.TRANSPOSE, Op.TRANSPOSE_CONV, "SignalDelay"),
}
"""These never look at a surplus last axis of their output."""
_MOST_INPUTS: dict[int, int] = {
    **dict.fromkeys((Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.PAD, Op.PADV2), 3),
    Op.RESHAPE: 2,
    Op.SVDF: 5,
    Op.TRANSPOSE_CONV: 4,
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: 24,
}
"""How many inputs TFLM allows the operators whose last input may be absent."""

_TFLM_CUSTOM = ("Signal", "TFLite_", "TFLM_", "CIRCULAR_BUFFER")

_ONLY_RANK = "only the rank differs, which an assertion or another kernel library may mind"
_OUTSIDE = "after the flatbuffer, where TFLM does not look"
_STORE_INSIDE = "Save the model with its buffers inside the flatbuffer"


def _is_in(node: Node, operators: Set[object]) -> bool:
    return node.operator.opcode in operators or node.name in operators


def report_storage(node: Node) -> None:
    """Report bytes that are not where TFLM looks, or that are where it expects none."""
    model = node.graph.stored_model
    corrupts = partial(node.tflm_misbehaves, cause=Cause.ENCODING)
    if node.operator.outside:
        corrupts("outside-bytes", f"has its options {_OUTSIDE}", fix=_STORE_INSIDE)
    for tensor in node.inputs if model.outside else ():
        if tensor.buffer in model.outside and tensor.data is not None:
            corrupts("outside-bytes", f"has its values {_OUTSIDE}", tensor, _STORE_INSIDE)
    for tensor in (*node.inputs, *node.outputs):
        if tensor.data is None and tensor.buffer and not tensor.is_variable:
            fed = tensor.index in model.subgraphs[node.subgraph].inputs
            if (fed or tensor.index in node.operator.outputs) and len(model.buffers[tensor.buffer]):
                message = "is written in each run but has stored bytes, so TFLM writes into flash"
                corrupts("placeholder-bytes", message, tensor, "Store no data for it")
        found = tensor.quantization
        if found and not found.has_zero_points and _is_scaled(node, tensor):
            message = "has scales but no zero points, so TFLM takes it to have neither"
            fix = "Store a zero point beside each scale"
            unread = Trait.MOVES_DATA in node.traits or _is_in(node, _IGNORES_SCALES)
            doubt = "this kernel does not read them, but the firmware may" if unread else None
            corrupts("missing-zero-points", message, tensor, fix, doubt=doubt)
    inputs = node.operator.inputs
    spare = inputs[-1:] == (ABSENT,) and len(inputs) > _MOST_INPUTS.get(node.operator.opcode, 0)
    if spare and node.operator.opcode not in _IGNORES_SPARE_INPUTS and not _is_users(node):
        message = f"lists {len(inputs)} inputs, of which the last is absent and one too many"
        corrupts("spare-input", message, fix="Leave it out of the list")


def _is_scaled(node: Node, tensor: Tensor) -> bool:
    """Return whether the kernel may read its scale. That of a bias is at most checked."""
    return tensor.type in ("int4", "int8", "uint8", "int16") or node.operator.opcode == Op.QUANTIZE


def _is_users(node: Node) -> bool:
    """Return whether it is a user's custom operator, of whose kernel nothing is known."""
    return node.operator.opcode == Op.CUSTOM and not node.name.startswith(_TFLM_CUSTOM)


def report_shapes(node: Node, already_reported: set[int | None]) -> None:
    """Report stored shapes that differ from those that configuring inferred."""
    subgraph = node.graph.stored_model.subgraphs[node.subgraph]
    for tensor in (*node.inputs, *node.outputs):
        stored, inferred = subgraph.tensors[tensor.index].shape, tensor.shape
        if stored == inferred or tensor.index in already_reported:
            continue
        writes = tensor.index in node.operator.outputs
        if -1 not in stored and squeezed(stored) == squeezed(inferred):
            harmless = _is_users(node) or _ignores_unit_axes(node, stored, inferred, writes)
        else:
            infers = node.operator.opcode in ({Op.RESHAPE} if -1 in stored else _INFERS_SHAPE)
            mended = infers and len(stored) == len(inferred)
            harmless = not writes or (mended and tensor.index not in subgraph.outputs)
        if not harmless:
            message = f"has the stored shape {list(stored)}, but the inputs give {list(inferred)}"
            node.tflm_misbehaves(
                "stale-shape",
                f"{message}, and TFLM trusts the file",
                tensor,
                FIXED_SHAPES,
                cause=Cause.SHAPE,
                doubt=_ONLY_RANK if writes and _survives_rank(node, stored, inferred) else None,
            )


def _survives_rank(node: Node, stored: Shape, inferred: Shape) -> bool:
    """Return whether the reference kernel fills an output of this stored shape all the same."""
    is_binary = Trait.ELEMENTWISE in node.traits and len(node.inputs) == 2
    if is_binary and not _is_in(node, {Op.MAXIMUM, Op.MINIMUM, *_COMPARES_SHAPES}):
        # Equal shapes take a flat loop.
        tensors = node.graph.stored_model.subgraphs[node.subgraph].tensors
        flat = len({tensors[tensor.index].shape for tensor in node.inputs}) == 1
        return flat and squeezed(stored) == squeezed(inferred)
    return _is_in(node, _WRITES_LEADING_AXES) and stored == (*inferred, 1)


def find_unplannable(model: Model, subgraph: Subgraph) -> Iterator[Finding]:
    """Yield a finding for each unused tensor that TFLM cannot size, as it sizes them all."""
    odd = [t for t in subgraph.tensors if not t.is_numeric and t.type != "bfloat16"]
    used = {i for op in subgraph.operators for i in (*op.inputs, *op.outputs)} if odd else set()
    for tensor in odd:
        if tensor.index not in used:
            where, fix = model.locate(subgraph.index, tensor=tensor), "Remove it from the model"
            message = f"is unused, but TFLM cannot size its type {tensor.type}"
            verdict = Verdict.TFLM_REFUSES
            yield Finding(verdict, Cause.TYPES, where, message, fix, defect="unused-tensor")


def _ignores_unit_axes(node: Node, stored: Shape, inferred: Shape, writes: bool) -> bool:
    opcode = node.operator.opcode
    if opcode in _COUNTS_ELEMENTS:
        return True
    if Trait.ELEMENTWISE in node.traits and opcode not in _COMPARES_SHAPES:
        # A kernel that broadcasts fills a shape with leading axes of length 1.
        aligned = (1,) * len(inferred) + stored == (1,) * len(stored) + inferred
        return len(node.inputs) == 1 or aligned
    return writes and (_is_in(node, _COUNTS_OUTPUT_ELEMENTS) or Trait.REDUCES in node.traits)
