"""The immutable model that both file formats are read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from microtwin.schema.c_declaration import CDeclaration
from microtwin.schema.errors import Location
from microtwin.schema.opcodes import Op, opcode_name
from microtwin.schema.options import Options
from microtwin.schema.tensor import Tensor

ABSENT = -1
"""The tensor index of an optional input that is left out."""

_CALL_FIELDS: dict[int, tuple[str, ...]] = {
    Op.IF: ("then_subgraph_index", "else_subgraph_index"),
    Op.WHILE: ("cond_subgraph_index", "body_subgraph_index"),
    Op.CALL_ONCE: ("init_subgraph_index",),
    Op.STABLEHLO_COMPOSITE: ("decomposition_subgraph_index",),
}


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """One step of a subgraph. Its operands are indices of tensors, with -1 for an absent one."""

    index: int
    opcode: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Options
    intermediates: tuple[int, ...] = ()
    custom_code: str = ""
    custom_options: bytes = b""
    version: int = 1
    outside: bool = False
    """Whether the custom options lie after the flatbuffer, where TFLM does not look."""
    stored_at: int = field(default=0, repr=False)
    """Where the file has its table, whose other fields the writer keeps; 0 for none."""

    @property
    def name(self) -> str:
        """The schema's name of the opcode, or a custom operator's own."""
        return self.custom_code if self.opcode == Op.CUSTOM else opcode_name(self.opcode)

    @property
    def callees(self) -> tuple[int, ...]:
        """The subgraphs that this operator runs, in the order in which TFLM plans them."""
        names = _CALL_FIELDS.get(self.opcode)
        return tuple(getattr(self.options, name) for name in names) if names else ()


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Operators in the order in which they run, and their tensors."""

    index: int
    name: str
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    stored_at: int = field(default=0, repr=False)

    def inputs_of(self, operator: Operator) -> list[Tensor | None]:
        """Return an operator's inputs by position, with None for an absent one."""
        return [None if index == ABSENT else self.tensors[index] for index in operator.inputs]

    def outputs_of(self, operator: Operator) -> list[Tensor]:
        return [self.tensors[index] for index in operator.outputs]

    def readers(self, tensor: int) -> Sequence[Operator]:
        """Return the operators that read the tensor with this index, each once and in order."""
        return self._readers.get(tensor, ())

    def writer(self, tensor: int) -> Operator | None:
        """Return the last operator that writes the tensor with this index, if any does."""
        return self._writers.get(tensor)

    @cached_property
    def _readers(self) -> dict[int, list[Operator]]:
        readers: dict[int, list[Operator]] = {}
        for operator in self.operators:
            for index in set(operator.inputs) - {ABSENT}:
                readers.setdefault(index, []).append(operator)
        return readers

    @cached_property
    def _writers(self) -> dict[int, Operator]:
        return {index: operator for operator in self.operators for index in operator.outputs}


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """A named entry point, with its inputs and outputs as {name: tensor index}."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """A validated TFLite or Circle model. `load_model` makes one."""

    format: Literal["tflite", "circle"]
    subgraphs: tuple[Subgraph, ...]
    metadata: Mapping[str, memoryview]
    signatures: tuple[Signature, ...]
    description: str
    data: bytes
    """The whole file. An edited model has none."""
    source: str | None = None
    """Where it was read from, for messages."""
    buffers: tuple[memoryview, ...] = ()
    """The file's, with the bytes that some writers store for a tensor that is not constant."""
    outside: frozenset[int] = frozenset()
    """The buffers that lie after the flatbuffer, where TFLM does not look."""
    base: bytes = b""
    """The file that an edited model was made from."""
    stored_at: int = 0
    declaration: CDeclaration | None = None
    """The declaration of the C array that the model was read from, if any."""

    def __repr__(self) -> str:
        operators = sum(len(subgraph.operators) for subgraph in self.subgraphs)
        return f"<Model of {self.source or 'bytes'}: {self.format}, {operators} operators>"

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    def locate(
        self, subgraph: int, operator: Operator | None = None, tensor: Tensor | None = None
    ) -> Location:
        return Location(
            self.source,
            subgraph,
            operator.index if operator else None,
            operator.name if operator else None,
            tensor.index if tensor else None,
            tensor.name if tensor else None,
        )
