"""How tensors are named and shown, in reports and on the command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from microtwin.schema import ABSENT, Model, Tensor, is_per_channel

_LONGEST = 48
_GAP = "..."
_WEIGHTED = re.compile(r"/(Conv2D|convolution|depthwise|MatMul|conv2d_transpose)\d*$")
"""Among the names of fused operations, that which holds the weights comes last."""
_CONTAINER = re.compile(r"(sequential|functional|model)(_\d+)*")
_INSIDE_A_LAYER = re.compile(
    r"(convolution|conv1d|depthwise|separable_conv2d|batchnorm|moments|resize|zeros|ones|ones_like"
    r"|strided_slice|while|einsum|TensorArray\w*|l2_normalize|(?:[A-Z][a-z]+)+[A-Z]*(?:V\d)?)(_\d+)?"
)


def short_name(name: str) -> str:
    """Shorten a name for a table, to the end of the first of the paths that a converter joined."""
    if len(name) <= _LONGEST:
        return name
    first, more, _ = name.partition(";")
    kept = first + (f";{_GAP}" if more else "")
    return kept if len(kept) <= _LONGEST else _GAP + kept[len(_GAP) - _LONGEST :]


def keras_layer(name: str) -> str | None:
    """Return the Keras layer in a name such as model/layer/operation, with any nested scopes."""
    first, last = name.partition(";")[0], name.rpartition(";")[2]
    scopes = (last if _WEIGHTED.search(last) else first).split("/")[1:-1]
    while len(scopes) > 1 and _CONTAINER.fullmatch(scopes[0]):
        del scopes[0]
    nested = takewhile(lambda scope: not _INSIDE_A_LAYER.fullmatch(scope), scopes[1:])
    return "/".join((*scopes[:1], *nested)) or None


def layer_of(model: Model, subgraph: int, operator: int) -> str | None:
    """Return an operator's Keras layer, from its outputs' names or else from its constants'."""
    tensors, op = model.subgraphs[subgraph].tensors, model.subgraphs[subgraph].operators[operator]
    constants = (i for i in op.inputs if i != ABSENT and tensors[i].data is not None)
    names = [tensors[index].name for index in op.outputs]
    names += [tensors[index].name for index in constants if tensors[index].type != "int32"]
    return next(filter(None, map(keras_layer, names)), None)


def positions_called(name: str, role: str, tensors: Sequence[Tensor]) -> list[int]:
    """Return the inputs or outputs that `name` may mean, by position (1 or input_1) or name."""
    return [
        position
        for position, tensor in enumerate(tensors)
        if name in (str(position), f"{role}_{position}", tensor.name, tensor.signature_name)
    ]


def describe_ports(role: str, tensors: Sequence[Tensor]) -> str:
    return ", ".join(
        f"{role}_{position} {tensor.signature_name or tensor.name!r} {tensor.describe()}"
        for position, tensor in enumerate(tensors)
    )


@dataclass(frozen=True, slots=True)
class TensorSummary:
    """A tensor without its values."""

    index: int
    name: str
    type: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    """The scale and zero point are None for a plain tensor and for a per-channel one."""
    per_channel: bool
    constant: bool
    signature_name: str | None = None
    """What the model's signature calls an input or output."""


def summarize_tensor(tensor: Tensor) -> TensorSummary:
    found = tensor.quantization
    single = found if found and not found.per_channel else None
    return TensorSummary(
        index=tensor.index,
        name=tensor.name,
        type=tensor.type,
        shape=tensor.shape,
        scale=single.scale if single else None,
        zero_point=single.zero_point if single else None,
        per_channel=is_per_channel(tensor),
        constant=tensor.data is not None,
        signature_name=tensor.signature_name,
    )
