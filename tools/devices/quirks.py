"""Finding the nodes on which a device's kernels depart from the pinned reference kernels."""

from collections.abc import Callable, Collection, Iterable, Iterator

from microtwin.interpreter import Finding, Node, type_rules
from microtwin.interpreter.kernels.common.weight_quirks import has_zero_point
from microtwin.tools.devices.formulas import cmsis_pointwise_rescales, scale_count
from microtwin.tools.devices.profile import Device, Quirk

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def _rank(node: Node) -> int:
    return max((len(tensor.shape) for tensor in (*node.inputs, *node.outputs)), default=0)


def _is_identity_of_matrix(node: Node) -> bool:
    order = node.known(1)
    return order is not None and order.tolist() == [0, 1] and min(node.input(0).shape) > 1


def _upsamples_unevenly(node: Node) -> bool:
    rows, columns = node.params.window.rows, node.params.window.columns
    square = rows.taps == columns.taps >= rows.stride == columns.stride
    exact = all(axis.input == axis.output * axis.stride for axis in (rows, columns))
    as_convolution = node.input(2).shape[3] > 16 and rows.stride <= 2
    crops = rows.before > 0 and rows.stride > 1 and not as_convolution
    return crops or not (square and exact)


CONDITIONS: dict[str, tuple[Collection[str], Callable[[Node], object]]] = {
    "always": ((), lambda node: True),
    "rank_above_4": ((), lambda node: _rank(node) > 4),
    "fused_activation": ((), lambda node: node.options.get("fused_activation_function")),
    "per_channel": (_WEIGHTED, lambda node: scale_count(node.input(1)) > 1),
    "zero_point": ((), lambda node: any(map(has_zero_point, (*node.inputs[:1], *node.outputs)))),
    "grouped": (("CONV_2D",), lambda node: node.params.groups > 1),
    "uneven_upsampling": (("TRANSPOSE_CONV",), _upsamples_unevenly),
    "identity_of_matrix": (("TRANSPOSE",), _is_identity_of_matrix),
    "runs_as_convolution": (("FULLY_CONNECTED",), cmsis_pointwise_rescales),
}
"""{name: (the operators that it is written for, or none for any; the test of a node)}"""


def _applies(quirk: Quirk, node: Node) -> bool:
    if node.name not in quirk.operators:
        return False
    operands = (node.optional_input(i) for i in range(len(node.operator.inputs)))
    inputs = tuple(tensor.type if tensor else None for tensor in operands)
    outputs = tuple(tensor.type for tensor in node.outputs)
    typed = not quirk.types or type_rules.any_matches(quirk.types, inputs, outputs)
    return typed and bool(CONDITIONS[quirk.when][1](node))


def find_quirks(configured: Iterable[Node], device: Device) -> Iterator[Finding]:
    for node in configured:
        for quirk in device._quirks:
            if _applies(quirk, node):
                yield Finding(quirk.verdict, "device", node.location(), quirk.message, quirk.fix)
