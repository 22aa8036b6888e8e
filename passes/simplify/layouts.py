"""Removing the transposes and reshapes that converters put between channels first and last."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from microtwin.interpreter import Node, Trait
from microtwin.passes.builder import DONE, PLAIN_RANK, GraphBuilder, Result
from microtwin.passes.calls import can_take, shaped
from microtwin.passes.tiling.layers import reduced_axes
from microtwin.schema import Op, Tensor, affine, is_per_channel, squeezed

_PADS = (Op.PAD, Op.PADV2, Op.MIRROR_PAD)


class _Ancestor(NamedTuple):
    """An earlier tensor from which a later one is made by moves and by functions of one value."""

    tensor: Tensor
    order: list[int]
    """The permutation that leads to the later one, over the axes that are longer than 1."""
    regrouped: bool
    """Whether a reshape then splits or merges those axes."""
    functions: tuple[Node, ...]
    """The element-wise nodes on the way, in order."""
    freed: tuple[Node, ...]
    """The moves on the way that have no other purpose."""

    @property
    def transposes(self) -> int:
        return sum(node.operator.opcode == Op.TRANSPOSE for node in self.freed)

    def mapped(self, b: GraphBuilder) -> Tensor:
        """Emit the functions, on the ancestor's own layout."""
        result = self.tensor
        for node in self.functions:
            result = b.emit(node.operator, [result], shaped(node.output, result.shape))
        return result


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, extent in enumerate(tensor.shape) if extent != 1]


def _permutation(node: Node | None) -> list[int] | None:
    order = node.known(1) if node and node.operator.opcode == Op.TRANSPOSE else None
    return None if order is None else (order.reshape(-1) % max(order.size, 1)).tolist()


def _is_move(node: Node) -> bool:
    moves = Trait.RESHAPES in node.traits or _permutation(node) is not None
    plain = moves and not (node.data.is_variable or node.output.is_variable)
    return plain and affine(node.data) == affine(node.output)


def _ancestors(b: GraphBuilder, node: Node | None) -> Iterator[_Ancestor]:
    """Yield the ancestors of a node's output, the nearest first."""
    order = list(range(len(squeezed(node.output.shape)))) if node else []
    regrouped, private, functions, freed = False, True, tuple[Node, ...](), tuple[Node, ...]()
    while node and not node.folded:
        private &= node is b.node or b.sole_reader(node) is not None
        if _is_move(node):
            freed += (node,) * private
            if permutation := _permutation(node):
                sources, results = _long_axes(node.data), _long_axes(node.output)
                order = [sources.index(permutation[results[axis]]) for axis in order]
            elif squeezed(node.data.shape) != squeezed(node.output.shape):
                if order != sorted(order):
                    return
                order, regrouped = list(range(len(squeezed(node.data.shape)))), True
            yield _Ancestor(node.data, order, regrouped, functions, freed)
        elif private and Trait.ELEMENTWISE in node.traits and len(node.inputs) == 1:
            functions = node, *functions
        else:
            return
        node = b.writer(node.data)


def merge_moves(b: GraphBuilder) -> Result:
    """Replace a chain of transposes and reshapes by one of each, or by none if they cancel."""
    node = b.node
    if not _is_move(node):
        return None
    if (later := next(b.followers(Op.TRANSPOSE, traits=Trait.RESHAPES), None)) and _is_move(later):
        return None  # The last move of a chain merges it.
    ancestors = list(_ancestors(b, node))[::-1]
    fixed = {*b.edit.lasting[node.subgraph], *b.edit.graph.model.subgraphs[node.subgraph].inputs}
    for ancestor in ancestors:
        source = ancestor.tensor
        is_copied = source.shape != node.output.shape or {source.index, node.output.index} <= fixed
        saves = ancestor.transposes or len(ancestor.freed) > is_copied
        if saves and ancestor.order == sorted(ancestor.order):
            return ancestor.mapped(b)
    for ancestor in ancestors:
        rank, sources = len(ancestor.tensor.shape), _long_axes(ancestor.tensor)
        if ancestor.transposes > 1 and rank <= PLAIN_RANK:
            direct = rank == len(node.output.shape) and not ancestor.regrouped
            places = _long_axes(node.output) if direct else sources
            taken = dict(zip(places, (sources[axis] for axis in ancestor.order), strict=True))
            spare = (axis for axis in range(rank) if axis not in sources)
            order = [taken[place] if place in taken else next(spare) for place in range(rank)]
            return b.transposed(ancestor.mapped(b), order)
    return None


def reduce_untransposed(b: GraphBuilder) -> Result:
    """Drop a transpose before a reduction, if the axes that remain keep their order."""
    node = b.node
    if Trait.REDUCES not in node.traits or node.known(1) is None:
        return None
    reduced = [axis in reduced_axes(node) for axis in _long_axes(node.data)]
    for ancestor in _ancestors(b, b.writer(node.data)):
        if ancestor.regrouped or not any(reduced):
            return None
        remaining = [axis for axis, gone in zip(ancestor.order, reduced, strict=True) if not gone]
        if ancestor.transposes and remaining == sorted(remaining):
            # The node keeps its rank, since a kernel's cost grows with it.
            places, extents = _long_axes(node.data), iter(squeezed(ancestor.tensor.shape))
            shape = [1 if extent == 1 else next(extents) for extent in node.data.shape]
            axes = sorted(places[axis] for axis in ancestor.order if axis not in remaining)
            keeps = node.options.get("keep_dims")
            result = [1 if a in axes else n for a, n in enumerate(shape) if keeps or a not in axes]
            source = b.reshaped(ancestor.mapped(b), shape)
            return b.clone_op([source, b.constant(axes)], tuple(result))
    return None


def cancel_around(b: GraphBuilder) -> Result:
    """Cancel the transposes around a group of operators that can work in any layout."""
    order = _permutation(b.node)
    if not order or b.node.folded or not _is_move(b.node) or len(order) > PLAIN_RANK:
        return None
    entries, group = _transposed_group(b, order)
    inverse, lasting = np.argsort(order).tolist(), b.edit.lasting[b.node.subgraph]
    exits, gain = [], 0
    for node in (*entries, *group):
        outside = [reader for reader in b.readers(node.output) if reader not in group]
        undoing = [r for r in outside if _permutation(r) == inverse and _is_move(r)]
        stays = node.output.index in lasting or len(undoing) < len(outside)
        gain += node.output.size * (len(undoing) + (node in entries) - stays)
        exits += undoing
    if gain <= 0 or not group or not b.edit.taken.isdisjoint(exits):
        return None
    plain = {entry.output.index: entry.data for entry in entries}
    for node in group:
        inner = GraphBuilder(b.edit, node)
        plain[node.output.index] = _untransposed(inner, plain, inverse)
        inner.commit(inner.transposed(plain[node.output.index], order))
    for node in exits:
        GraphBuilder(b.edit, node).commit(plain[node.data.index])
    b.edit.taken.update(entries)
    return DONE


def _transposed_group(b: GraphBuilder, order: list[int]) -> tuple[list[Node], list[Node]]:
    """Return the transposes like this one, and the connected nodes that read only from them."""
    component: dict[int, set[Node]] = {}
    for node in b.edit.graph.nodes[b.node.subgraph]:
        sources = [t.index for t in node.inputs if not t.is_constant]
        if node in b.edit.taken or node.folded or not sources:
            continue
        if _permutation(node) == order and _is_move(node):
            component[node.output.index] = {node}
        elif all(index in component for index in sources) and _takes_any_layout(node, len(order)):
            joined = {node}.union(*(component[index] for index in sources))
            component |= {member.output.index: joined for member in joined}
    members = sorted(component[b.node.output.index], key=lambda node: node.operator.index)
    entries = [node for node in members if node.operator.opcode == Op.TRANSPOSE]
    return entries, [node for node in members if node not in entries]


def _takes_any_layout(node: Node, rank: int) -> bool:
    if len(node.outputs) != 1 or len(node.output.shape) != rank:
        return False
    if any(is_per_channel(t) or not can_take(t) for t in (*node.inputs, node.output)):
        return False
    if Trait.ELEMENTWISE in node.traits or node.operator.opcode == Op.CONCATENATION:
        return True
    lists_axes = node.operator.opcode in _PADS or Trait.REDUCES in node.traits
    return lists_axes and node.input(1).is_constant


def _untransposed(b: GraphBuilder, plain: dict[int, Tensor], inverse: Sequence[int]) -> Tensor:
    """Emit the node on the tensors in `plain`, with its constants and axes permuted to match."""
    node, rank, options = b.node, len(inverse), {}
    operands = [tensor and plain.get(tensor.index, tensor) for tensor in node.operands]
    if Trait.REDUCES in node.traits:
        operands[1] = b.constant(sorted(map(inverse.index, reduced_axes(node))))
    elif node.operator.opcode in _PADS:
        operands[1] = b.constant(node.constant(1)[inverse])
    else:
        for position, tensor in enumerate(node.inputs):
            values = tensor.values()
            if values is not None and (values.size > 1 or "axis" in node.options):
                values = values.reshape((1,) * (rank - values.ndim) + values.shape)
                operands[position] = b.constant(values.transpose(inverse), tensor.quantization)
        if "axis" in node.options:
            options["axis"] = inverse.index(node.options.axis % rank)
    shape = tuple(node.output.shape[axis] for axis in inverse)
    return b.clone_op(operands, shape, **options)
