"""Where TFLM goes wrong by trusting the file. It infers no shape, and reads only the flatbuffer."""

from collections.abc import Iterator

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause, Finding, Verdict
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.traits import Trait
from microtwin.schema import ABSENT, Model, Op, Shape, Subgraph, Tensor, squeezed


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FLAT = _names(
    "ABS ADD_N CAST COS DEQUANTIZE ELU FLOOR FULLY_CONNECTED HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT "
    "LOGISTIC NEG QUANTIZE RELU RELU6 RESHAPE RSQRT SIN SQRT SQUARE TANH ZEROS_LIKE"
)
"""These go by the number of elements, whatever axes of length 1 their operands have."""
_WRITES_FLAT = _FLAT | _names(
    "ARG_MAX ARG_MIN BATCH_MATMUL DYNAMIC_UPDATE_SLICE GATHER GATHER_ND MEAN REDUCE_ALL REDUCE_MAX "
    "REDUCE_MIN REVERSE_V2 SHAPE SLICE SUM TFLM_DECODE TFLite_Detection_PostProcess UNPACK"
)
_BROADCASTS = _names(
    "ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND "
    "LOGICAL_OR MAXIMUM MINIMUM MUL NOT_EQUAL SQUARED_DIFFERENCE SUB"
)
"""These fill a shape with leading axes of length 1."""
_INFERS_SHAPE = _names("DEPTH_TO_SPACE GATHER GATHER_ND L2_POOL_2D SPACE_TO_DEPTH")
"""These overwrite the stored extents, as RESHAPE does a -1, but firmware is told the old size."""
_IGNORES_SPARE_INPUTS = _names(
    "ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D DIV EQUAL FILL FLOOR FULLY_CONNECTED GREATER "
    "GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR LOGISTIC MAXIMUM MAX_POOL_2D MINIMUM "
    "MIRROR_PAD NEG NOT_EQUAL PRELU READ_VARIABLE RELU RELU6 SPLIT SUB UNPACK VAR_HANDLE"
)
_IGNORES_SCALES = _names(
    "ARG_MAX ARG_MIN ASSIGN_VARIABLE CIRCULAR_BUFFER L2_NORMALIZATION MAXIMUM MINIMUM "
    "READ_VARIABLE RESIZE_BILINEAR SELECT_V2 SHAPE TFLM_DECODE ZEROS_LIKE"
)
_WRITES_LEADING_AXES = _names(
    "AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D EMBEDDING_LOOKUP L2_NORMALIZATION MAX_POOL_2D "
    "MIRROR_PAD SOFTMAX SPLIT SPLIT_V SQUEEZE SignalDelay TRANSPOSE TRANSPOSE_CONV"
)
"""These never look at a surplus last axis of their output."""
_OPTIONAL_INPUTS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "PAD": 3,
    "PADV2": 3,
    "RESHAPE": 2,
    "SVDF": 5,
    "TRANSPOSE_CONV": 4,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 24,
}
"""The most inputs of the operators whose last may be absent."""

_TFLM_CUSTOM = ("Signal", "TFLite_", "TFLM_", "CIRCULAR_BUFFER")

_ONLY_RANK = "only the rank differs, which an assertion or another kernel library may mind"
_STORE_INSIDE = "Save the model with its buffers inside the flatbuffer"


def report_storage(node: Node) -> None:
    """Bytes that are not where TFLM looks, or that are where it expects none."""
    model = node.graph.stored_model
    if node.operator.outside:
        message = "has its options after the flatbuffer, where TFLM does not look"
        _spoils(node, message, None, _STORE_INSIDE, "outside-bytes")
    for tensor in node.inputs if model.outside else ():
        if tensor.buffer in model.outside and tensor.data is not None:
            message = "has its values after the flatbuffer, where TFLM does not look"
            _spoils(node, message, tensor, _STORE_INSIDE, "outside-bytes")
    for tensor in (*node.inputs, *node.outputs):
        if tensor.data is None and tensor.buffer and not tensor.is_variable:
            fed = tensor.index in model.subgraphs[node.subgraph].inputs
            if (fed or tensor.index in node.operator.outputs) and len(model.buffers[tensor.buffer]):
                message = "is written in each run but has stored bytes, so TFLM writes into flash"
                _spoils(node, message, tensor, "Store no data for it", "placeholder-bytes")
        found = tensor.quantization
        if found and not found.has_zero_points and _is_scaled(node, tensor):
            message = "has scales but no zero points, so TFLM takes it to have neither"
            fix = "Store a zero point beside each scale"
            unread = Trait.MOVES_DATA in node.traits or node.name in _IGNORES_SCALES
            doubt = "this kernel does not read them, but the firmware may" if unread else None
            node.tflm_misbehaves(
                "missing-zero-points", message, tensor, fix, cause=Cause.ENCODING, doubt=doubt
            )
    inputs = node.operator.inputs
    spare = inputs[-1:] == (ABSENT,) and len(inputs) > _OPTIONAL_INPUTS.get(node.name, 0)
    if spare and node.name not in _IGNORES_SPARE_INPUTS and not _is_users(node):
        message = f"lists {len(inputs)} inputs, of which the last is absent and one too many"
        _spoils(node, message, None, "Leave it out of the list", "spare-input")


def _is_scaled(node: Node, tensor: Tensor) -> bool:
    """Whether the kernel may read its scale. That of a bias is at most checked."""
    return tensor.type in ("int4", "int8", "uint8", "int16") or node.name == "QUANTIZE"


def _is_users(node: Node) -> bool:
    """Nothing is known of the firmware's own kernels."""
    return node.operator.opcode == Op.CUSTOM and not node.name.startswith(_TFLM_CUSTOM)


def _spoils(node: Node, message: str, tensor: Tensor | None, fix: str, defect: str) -> None:
    node.tflm_misbehaves(defect, message, tensor, fix, cause=Cause.ENCODING)


def report_shapes(node: Node, already_reported: set[int | None]) -> None:
    """Stored shapes other than those that configuring inferred."""
    subgraph = node.graph.stored_model.subgraphs[node.subgraph]
    for tensor in (*node.inputs, *node.outputs):
        stored, inferred = subgraph.tensors[tensor.index].shape, tensor.shape
        if stored == inferred or tensor.index in already_reported:
            continue
        writes = tensor.index in node.operator.outputs
        if -1 not in stored and squeezed(stored) == squeezed(inferred):
            harmless = _is_users(node) or _ignores_unit_axes(node.name, stored, inferred, writes)
        else:
            infers = node.name == "RESHAPE" if -1 in stored else node.name in _INFERS_SHAPE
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
    if node.name in _BROADCASTS - {"MAXIMUM", "MINIMUM"}:  # Equal shapes take a flat loop.
        tensors = node.graph.stored_model.subgraphs[node.subgraph].tensors
        flat = len({tensors[tensor.index].shape for tensor in node.inputs}) == 1
        return flat and squeezed(stored) == squeezed(inferred)
    return node.name in _WRITES_LEADING_AXES and stored == (*inferred, 1)


def find_unplannable(model: Model, subgraph: Subgraph) -> Iterator[Finding]:
    """TFLM sizes every tensor, whether or not an operator uses it."""
    odd = [t for t in subgraph.tensors if not t.is_numeric and t.type != "bfloat16"]
    used = {i for op in subgraph.operators for i in (*op.inputs, *op.outputs)} if odd else set()
    for tensor in odd:
        if tensor.index not in used:
            yield Finding(
                Verdict.TFLM_REFUSES,
                Cause.TYPES,
                model.locate(subgraph.index, tensor=tensor),
                f"is unused, but TFLM cannot size its type {tensor.type}",
                "Remove it from the model",
                defect="unused-tensor",
            )


def _ignores_unit_axes(name: str, stored: Shape, inferred: Shape, writes: bool) -> bool:
    if name in _BROADCASTS:
        return (1,) * len(inferred) + stored == (1,) * len(stored) + inferred
    return name in (_WRITES_FLAT if writes else _FLAT)
