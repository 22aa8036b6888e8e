"""The immutable model that both file formats are read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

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
}


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    index: int
    opcode: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Options
    intermediates: tuple[int, ...] = ()
    custom_code: str = ""
    custom_options: bytes = b""
    version: int = 1

    @property
    def name(self) -> str:
        """The schema's name of the opcode, or a custom operator's own."""
        return self.custom_code if self.opcode == Op.CUSTOM else opcode_name(self.opcode)

    @property
    def callees(self) -> tuple[int, ...]:
        """The subgraphs that this operator runs, in the order in which TFLM plans them."""
        return tuple(getattr(self.options, name) for name in _CALL_FIELDS.get(self.opcode, ()))


@dataclass(frozen=True, slots=True, eq=False)
class Subgraph:
    index: int
    name: str
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """A named entry point, with its inputs and outputs as {name: tensor index}."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    format: Literal["tflite", "circle"]
    subgraphs: tuple[Subgraph, ...] = field(repr=False)
    metadata: Mapping[str, memoryview] = field(repr=False)
    signatures: tuple[Signature, ...] = field(repr=False)
    description: str
    data: bytes = field(repr=False)
    """The whole flatbuffer."""
    source: str | None = None
    """Where it was read from, for messages."""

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
