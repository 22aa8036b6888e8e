"""Making a new Model from an old one. No bytes are written, so an edit is cheap and linear."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema.model import ABSENT, Model, Operator, Signature, Subgraph
from microtwin.schema.options import make_options
from microtwin.schema.tensor import Quantization, Tensor

OPERATOR_METADATA = ("model_control_dependencies", "ONE_op_table", "ONE_execution_plan_table")
"""Entries that name operators by their place."""
_PLAN_METADATA = ("OfflineMemoryAllocation", "MicrotwinPlanAssumptions")

Operand = Tensor | int | None
"""A tensor, its index, or None for an absent input."""
Sources = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Origins:
    """`operators[subgraph][new index]` is the old index, and so for `tensors`; None if new.

    An operator's origin is the one whose work it does, wholly or in part. A tensor's origin is the
    one whose values it holds, all of them.
    """

    operators: tuple[Sources, ...]
    tensors: tuple[Sources, ...]

    @classmethod
    def identity(cls, model: Model) -> "Origins":
        return cls(
            tuple(tuple(range(len(s.operators))) for s in model.subgraphs),
            tuple(tuple(range(len(s.tensors))) for s in model.subgraphs),
        )

    def then(self, later: "Origins") -> "Origins":
        """Return the origins through this edit and one made after it."""

        def through(first: Sequence[Sources], second: Sequence[Sources]) -> tuple[Sources, ...]:
            return tuple(
                tuple(None if index is None else old[index] for index in new)
                for old, new in zip(first, second, strict=False)
            )

        operators = through(self.operators, later.operators)
        return Origins(operators, through(self.tensors, later.tensors))

    def surviving(self, subgraph: int = 0) -> dict[int, int]:
        """Return {old index: new index} of the tensors that both models have."""
        return {old: new for new, old in enumerate(self.tensors[subgraph]) if old is not None}


class SubgraphEditor:
    """Until the edit is finished, old tensors and operators keep their indices."""

    def __init__(self, old: Subgraph) -> None:
        self.old = old
        self.name = old.name
        self.tensors = list(old.tensors)
        self.inputs, self.outputs = list(old.inputs), list(old.outputs)
        self.spare: set[int] = set()
        """New tensors that stay although nothing uses them."""
        self._steps = [[op] for op in old.operators]
        self._order: Sequence[int] = range(len(old.operators))
        self._place: int | None = None
        self._substitutes: dict[int, int] = {}
        self._constants: dict[tuple[Any, ...], Tensor] = {}

    def tensor(self, like: Tensor, **changes: Any) -> Tensor:
        """Add a tensor with the shape, type and quantisation of `like`, but for `changes`."""
        blank = Tensor(len(self.tensors), "", like.shape, like.type, like.quantization)
        self.tensors.append(replace(blank, **changes))
        return self.tensors[-1]

    def constant(self, values: ArrayLike, quantization: Quantization | None = None) -> Tensor:
        """Add a constant, or return an equal one. Python's integers become int32."""
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        content, kind = array.tobytes(), array.dtype.name
        found = quantization
        scaling = found and (found.scales.tobytes(), found.zero_points.tobytes(), found.axis)
        key = content, kind, array.shape, scaling
        if key not in self._constants:
            like = Tensor(0, "", array.shape, kind, quantization)
            self._constants[key] = self.tensor(like, data=memoryview(content))
        return self._constants[key]

    def update(self, tensor: Tensor, **changes: Any) -> Tensor:
        """Change a tensor's fields, for all of its users."""
        self.tensors[tensor.index] = replace(self.tensors[tensor.index], **changes)
        return self.tensors[tensor.index]

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Use `new` wherever `old` is read or written, in operators added later too."""
        if (end := self.current(new).index) != old.index:
            self._substitutes[old.index] = end
            self.inputs = [end if index == old.index else index for index in self.inputs]
            self.outputs = [end if index == old.index else index for index in self.outputs]

    def current(self, tensor: Tensor) -> Tensor:
        """Return the tensor that stands for this one, after all substitutions and updates."""
        return self.tensors[self._resolved(tensor.index)]

    def _resolved(self, index: int) -> int:
        while index in self._substitutes:
            index = self._substitutes[index]
        return index

    def remove(self, *operators: Operator) -> None:
        for op in operators:
            self._steps[op.index] = []

    def retain(self, operators: Collection[Operator]) -> None:
        """Remove all others, be they old or new. Take them from `operators`."""
        kept = set(operators)
        self._steps = [[op for op in step if op in kept] for step in self._steps]

    @contextmanager
    def replacing(self, *operators: Operator) -> Iterator[None]:
        """Remove these operators. Those added within the block run where the last of them did."""
        self.remove(*operators)
        self._place = max(op.index for op in operators)
        yield
        self._place = None

    def add(
        self,
        opcode: int,
        inputs: Iterable[Operand],
        outputs: Iterable[Operand],
        *,
        origin: Operator | None = None,
        **options: Any,
    ) -> None:
        """Add a builtin operator. Its origin is by default the one in whose place it runs."""
        assert self._place is not None, "operators are added within replacing()"
        index, chosen = origin.index if origin else self._place, make_options(opcode, options)
        op = Operator(index, opcode, _indices(inputs), _indices(outputs), chosen)
        self._steps[self._place].append(op)

    def copy(
        self,
        op: Operator,
        inputs: Iterable[Operand] | None = None,
        outputs: Iterable[Operand] | None = None,
        **options: Any,
    ) -> None:
        """Add an old operator once more, with other operands or some other options."""
        assert self._place is not None, "operators are added within replacing()"
        copy = replace(
            op,
            inputs=op.inputs if inputs is None else _indices(inputs),
            outputs=op.outputs if outputs is None else _indices(outputs),
            options=make_options(op.opcode, {**op.options, **options}) if options else op.options,
        )
        self._steps[self._place].append(copy)

    def reorder(self, order: Sequence[int]) -> None:
        """Set the order of the old operators, by index. Their replacements move with them."""
        assert sorted(order) == list(range(len(self._steps)))
        self._order = order

    @property
    def operators(self) -> list[Operator]:
        """As they stand. The `index` of each is that of its origin."""
        for step in self._steps if self._substitutes else ():
            for at, op in enumerate(step):
                if not self._substitutes.keys().isdisjoint((*op.inputs, *op.outputs)):
                    inputs = tuple(map(self._resolved, op.inputs))
                    outputs = tuple(map(self._resolved, op.outputs))
                    step[at] = replace(op, inputs=inputs, outputs=outputs)
        return [op for place in self._order for op in self._steps[place]]

    def clear(self) -> None:
        """Remove every operator, input and output."""
        self.retain(())
        self.inputs, self.outputs = [], []


class Editor:
    """Change `main` or `subgraphs`, `metadata`, `signatures` and `outside`, then call `finish`."""

    def __init__(self, model: Model) -> None:
        self.old = model
        self.subgraphs = [SubgraphEditor(subgraph) for subgraph in model.subgraphs]
        self.main = self.subgraphs[0]
        self.metadata: dict[str, bytes | memoryview] = dict(model.metadata)
        self.signatures = list(model.signatures)
        self.outside = set(model.outside)

    def finish(self, *, prune: bool = False) -> tuple[Model, Origins]:
        """Return the new model, which has no `data` until it is written and read.

        Tensors that the edit left without a user are dropped, and with `prune` all that have none.
        So is old metadata that the edit made wrong, such as an offline plan. New tensors get names.
        """
        old = self.old
        self._drop_uncalled()
        self.signatures = [
            _mapped(s, self.subgraphs[s.subgraph]._resolved) for s in self.signatures
        ]
        operators = [editor.operators for editor in self.subgraphs]
        kept = [self._kept(e, ops, prune) for e, ops in zip(self.subgraphs, operators, strict=True)]
        names = {tensor.name for editor in self.subgraphs for tensor in editor.tensors}
        for editor, ops in zip(self.subgraphs, operators, strict=True):
            _name_new_tensors(editor, ops, names)
        numbers = [{ABSENT: ABSENT} | {index: n for n, index in enumerate(k)} for k in kept]
        subgraphs = tuple(map(_renumbered, self.subgraphs, operators, numbers))
        metadata = self._metadata(subgraphs)
        released = _used_buffers(old.subgraphs, old.metadata.values(), old)
        released -= _used_buffers(subgraphs, metadata.values(), old)
        buffers = (memoryview(b"") if n in released else data for n, data in enumerate(old.buffers))
        model = replace(
            old,
            subgraphs=subgraphs,
            metadata=MappingProxyType(metadata),
            signatures=tuple(_mapped(s, numbers[s.subgraph].__getitem__) for s in self.signatures),
            buffers=tuple(buffers),
            outside=frozenset(self.outside - released),
            data=b"",
            base=old.data or old.base,
        )
        return model, Origins(
            tuple(tuple(op.index for op in ops) for ops in operators),
            tuple(
                tuple(index if index < len(s.tensors) else None for index in indices)
                for s, indices in zip(old.subgraphs, kept, strict=False)
            ),
        )

    def _drop_uncalled(self) -> None:
        """Empty the subgraphs that lost their last caller, and remove those at the end.

        Any other keeps its place, so that a subgraph has the same index in both models.
        """
        called = {i for s in self.old.subgraphs for op in s.operators for i in op.callees}
        if not called:
            return
        roots = {s.index for s in self.old.subgraphs if s.operators or s.outputs} - called
        pending = list({0, *roots, *(signature.subgraph for signature in self.signatures)})
        reached = set(pending)
        while pending:
            callees = {i for op in self.subgraphs[pending.pop()].operators for i in op.callees}
            pending += callees - reached
            reached |= callees
        del self.subgraphs[max(reached) + 1 :]
        for editor in self.subgraphs:
            if editor.old.index not in reached:
                editor.clear()

    def _kept(self, editor: SubgraphEditor, operators: list[Operator], prune: bool) -> list[int]:
        old, everything = editor.old, range(len(editor.tensors))
        if any(tensor.encoding for tensor in editor.tensors if tensor.data is not None):
            return list(everything)  # Encodings name other tensors, in ways that we do not read.
        used = {*editor.inputs, *editor.outputs, *editor.spare, *_operands(operators)}
        for signature in self.signatures:
            if signature.subgraph == old.index:
                used.update(signature.inputs.values(), signature.outputs.values())
        if not prune:
            were_used = {*old.inputs, *old.outputs, *_operands(old.operators)}
            used.update(set(range(len(old.tensors))) - were_used)
        return [index for index in everything if index in used]

    def _metadata(self, subgraphs: Sequence[Subgraph]) -> dict[str, memoryview]:
        stale: list[str] = []
        for editor, new in zip(self.subgraphs, subgraphs, strict=True):
            old = editor.old
            if [op.index for op in editor.operators] != list(range(len(old.operators))):
                stale += OPERATOR_METADATA
            if _plan_basis(old) != _plan_basis(new):
                stale += _PLAN_METADATA
        return {
            name: content if isinstance(content, memoryview) else memoryview(content)
            for name, content in self.metadata.items()
            if name not in stale or content is not self.old.metadata.get(name)
        }


def _indices(operands: Iterable[Operand]) -> tuple[int, ...]:
    return tuple(ABSENT if t is None else t.index if isinstance(t, Tensor) else t for t in operands)


def _operands(operators: Iterable[Operator]) -> Iterator[int]:
    return (index for op in operators for index in (*op.inputs, *op.outputs, *op.intermediates))


def _name_new_tensors(editor: SubgraphEditor, operators: list[Operator], used: set[str]) -> None:
    """Give each a unique name such as "op12_3", since other tools look tensors up by name.

    The names are short because they take flash. A stripped subgraph stays without names.
    """
    old, numbers = editor.old, count()
    inner = [t.name for t in old.tensors if t.index not in (*old.inputs, *old.outputs)]
    if inner and not any(inner):
        return
    users = {index: op.index for op in reversed(operators) for index in _operands([op])}
    for tensor in editor.tensors[len(old.tensors) :]:
        if not tensor.name:
            candidates = (f"op{users.get(tensor.index, '')}_{number}" for number in numbers)
            name = next(name for name in candidates if name not in used)
            used.add(editor.update(tensor, name=name).name)


def _plan_basis(subgraph: Subgraph) -> tuple[list[Any], ...]:
    return (
        [(op.opcode, op.inputs, op.outputs) for op in subgraph.operators],
        [(t.shape, t.type, t.data is None) for t in subgraph.tensors],
    )


def _used_buffers(
    subgraphs: Iterable[Subgraph], metadata: Iterable[memoryview], old: Model
) -> set[int]:
    tensors = [tensor for subgraph in subgraphs for tensor in subgraph.tensors]
    contents = {id(content) for content in (*metadata, *(tensor.data for tensor in tensors))}
    by_content = {n for n, content in enumerate(old.buffers) if id(content) in contents}
    return by_content | {tensor.buffer for tensor in tensors if tensor.data is None}


def _renumbered(
    editor: SubgraphEditor, operators: Sequence[Operator], numbers: dict[int, int]
) -> Subgraph:
    def renumber(indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(numbers.__getitem__, indices))

    def moved(index: int, op: Operator) -> Operator:
        inputs, outputs, inner = map(renumber, (op.inputs, op.outputs, op.intermediates))
        if (index, inputs, outputs, inner) == (op.index, op.inputs, op.outputs, op.intermediates):
            return op
        return replace(op, index=index, inputs=inputs, outputs=outputs, intermediates=inner)

    tensors = (tensor for tensor in editor.tensors if tensor.index in numbers)
    return replace(
        editor.old,
        name=editor.name,
        tensors=tuple(t if t.index == n else replace(t, index=n) for n, t in enumerate(tensors)),
        operators=tuple(moved(index, op) for index, op in enumerate(operators)),
        inputs=renumber(editor.inputs),
        outputs=renumber(editor.outputs),
    )


def _mapped(signature: Signature, new_index: Callable[[int], int]) -> Signature:
    inputs, outputs = (
        MappingProxyType({name: new_index(index) for name, index in tensors.items()})
        for tensors in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs)
