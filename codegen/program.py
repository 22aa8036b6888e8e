"""A compiled model: its layers, their schedule, and the C files that hold them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from microtwin.codegen.emitters.state import ENDS_EARLY, CustomCall
from microtwin.codegen.layer import COperand, Layer, Rows, Target, error_macro
from microtwin.codegen.lowering import Lowered, Lowering, natural_row
from microtwin.codegen.memory import Schedule, Storage, plan_rows, validate
from microtwin.codegen.source import Definition, Source, render, words
from microtwin.codegen.text import c_type, comment, narrowed, plus
from microtwin.interpreter import Graph
from microtwin.schema import Tensor

_PARAMETERS = {
    "arena": "uint8_t *",
    "row": "int ",
    "scratch": "uint8_t *",
    "read_row": "row_reader ",
    "context": "void *",
}


def compile_graph(
    graph: Graph,
    name: str = "model",
    target: Target = Target(),  # noqa: B008  (it is frozen)
    *,
    ram: int | None = None,
    input_rows: bool = False,
    drop_channels: bool = True,
    origins: Sequence[int | None] = (),
) -> "Program":
    """Compile a graph. Its arena is the smallest, or within `ram` if that can be had.

    If the graph is a rewritten one, `origins` gives each operator's number in the user's file.
    """
    source = Source()
    lowered = Lowering(graph, source, target, name).run(input_rows, drop_channels)
    loops, storages = [layer.loop for layer in lowered.layers], lowered.storages
    schedule = plan_rows(loops, storages, ram)
    return Program(graph, name, target, input_rows, lowered, schedule, source, origins)


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    name: str
    """What its public names start with."""
    target: Target
    input_rows: bool
    lowered: Lowered
    schedule: Schedule
    source: Source
    origins: Sequence[int | None]

    @property
    def layers(self) -> list[Layer]:
        return self.lowered.layers

    @property
    def arena(self) -> int:
        return self.schedule.size

    @cached_property
    def definitions(self) -> list[Definition]:
        """The constants and functions that a firmware links."""
        return self.source.used_by([*self._macros.values(), self._entry_points(False)])

    @property
    def constant_bytes(self) -> int:
        return sum(d.values.nbytes for d in self.definitions if d.values is not None)

    @property
    def traced(self) -> list[Tensor]:
        """The tensors whose values `trace` reports."""
        written = (w.rows.operand.tensor for layer in self.layers for w in layer.written)
        return [tensor for tensor in written if tensor.index >= 0 and tensor.size]

    def files(self, *, trace: bool = False, original: bytes | None = None) -> dict[str, str]:
        """Return the header and the source by file name, once the schedule has been validated.

        With `trace`, a second entry point reports each row of each layer. The header has the hash
        of `original`, by default the file that the graph was read from.
        """
        validate(self.schedule, [layer.loop for layer in self.layers], self.lowered.storages)
        data = self.graph.stored_model.data if original is None else original
        custom = {
            x.primitive.function: comment(x.primitive.name)
            for x in self.layers
            if isinstance(x.primitive, CustomCall)
        }
        ports = {"INPUT": self.lowered.inputs, "OUTPUT": self.lowered.outputs}
        header = render(
            "model.h",
            **self._common,
            trace=trace,
            arena=self.arena,
            ports=describe_ports(self.name, data, *([x.tensor for x in p] for p in ports.values())),
            rows=[
                (
                    x.size // natural_row(x.tensor.shape),
                    natural_row(x.tensor.shape) * x.dtype.itemsize,
                )
                for x in self.lowered.inputs
            ],
            errors=[
                (error_macro(self.name, text), status, comment(text))
                for text, status in self.source.errors.items()
            ],
            custom=custom,
        )
        entry_points = self._entry_points(trace)
        definitions = self.source.used_by([entry_points, *self._macros.values()])
        code = render(
            "model.c",
            **self._common,
            constants=[d.text() for d in definitions if d.values is not None],
            macros=self._macros,
            functions=[d.text() for d in definitions if d.values is None],
            entry_points=entry_points,
            words=words("\n".join(d.code for d in definitions)),
        )
        return {f"{self.name}.h": header, f"{self.name}.c": code}

    @property
    def _common(self) -> dict[str, Any]:
        names = {"name": self.name, "NAME": self.name.upper(), "ENDS_EARLY": ENDS_EARLY}
        return names | {"input_rows": self.input_rows, "target": self.target}

    @cached_property
    def _macros(self) -> dict[str, str]:
        """The definition of each macro that gives an address in the arena."""
        views = (rows for layer in self.layers for rows in layer.views if rows.operand.storage)
        return dict(map(self._macro, views))

    def _macro(self, rows: Rows) -> tuple[str, str]:
        storage, kind = rows.operand.storage, c_type(rows.operand.dtype)
        assert storage
        offsets, block = self.schedule.offsets[storage], self.schedule.block_bytes[storage]
        if rows.count == 1:
            return rows.name, f"(({kind} *)({plus('arena', offsets[0])}))"
        size = rows.size * rows.operand.dtype.itemsize
        if np.all(np.diff(offsets) == block):
            address = f"{plus('arena', offsets[0])} + (y) * {size}"
        else:
            table = self.source.constant(f"{storage.name}_offsets", narrowed(np.array(offsets)))
            index = f"(unsigned)(y) / {block // size}"
            within = f"(unsigned)(y) % {block // size} * {size}"
            address = (
                f"arena + {table}[y]" if block == size else f"arena + {table}[{index}] + {within}"
            )
        return f"{rows.name}(y)", f"(({kind} *)({address}))"

    def _function(self, layer: Layer) -> dict[str, Any]:
        """Define a layer's function, and return how to call it."""
        body = "\n".join(layer.lines)
        used = words(body)
        if any(rows.operand.storage and rows.name in used for rows in layer.views):
            used.add("arena")  # The macros read it.
        names = [name for name in _PARAMETERS if name in used]
        head, returns = ("LAYER int", True) if "return" in used else ("LAYER void", False)
        body = f"{_title(layer, self.origins)}\n{body}" + "\nreturn 0;" * returns
        parameters = [_PARAMETERS[name] + name for name in names]
        function = self.source.function(f"run_{layer.stem}", head, parameters, body)
        written = [w for w in layer.written if w.rows.operand.tensor.index >= 0 and w.rows.size]
        return {"call": f"{function}({', '.join(names)})", "returns": returns, "written": written}

    def _entry_points(self, trace: bool) -> str:
        schedule, source = self.schedule, self.source
        columns = np.array(schedule.calls, np.int64).reshape(-1, 4).T
        tables = {
            role: f"{source.constant(f'call_{role}', narrowed(values))}[call]"
            if np.ptp(values)
            else str(values[0])
            for role, values in zip(("layers", "firsts", "counts", "scratch"), columns, strict=True)
            if len(values)
        }
        return render(
            "entry_points.c",
            **self._common,
            trace=trace,
            layers=list(map(self._function, self.layers)),
            calls=len(schedule.calls),
            tables=tables,
            resets=[self._reset(s) for s in self.lowered.storages if s.initial],
            inputs=list(map(self._address, self.lowered.inputs)),
            outputs=list(map(self._address, self.lowered.outputs)),
        )

    def _reset(self, storage: Storage) -> str:
        assert storage.initial
        target = plus("(uint8_t *)arena", self.schedule.offsets[storage][0])
        if len(set(storage.initial)) == 1:
            return f"memset({target}, {storage.initial[0]}, {storage.nbytes});"
        initial = self.source.constant(
            f"{storage.name}_initial", np.frombuffer(storage.initial, np.uint8)
        )
        return f"memcpy({target}, {initial}, {storage.nbytes});"

    def _address(self, operand: COperand) -> int | str:
        """Return an offset in the arena, or the name of a constant."""
        if operand.storage:
            return self.schedule.offsets[operand.storage][0]
        return self.source.constant(operand.name, np.asarray(operand.values))


def _title(layer: Layer, origins: Sequence[int | None]) -> str:
    """Return the comment that names a layer."""
    if not layer.node:
        return f"/* Fetches a row of the input {comment(repr(layer.output.tensor.name))}. */"
    inputs = ", ".join(x.tensor.describe() for x in layer.inputs if x and x.storage)
    outputs = ", ".join(x.tensor.describe() for x in layer.outputs)
    name = comment(layer.node.output.name[:80]) if layer.node.outputs else ""
    index = layer.node.operator.index
    title = f"Operator {origins[index] if origins else index}, {comment(layer.node.name)}"
    title += f', "{name}"' if name else ""
    return f"/* {title}:\n * {inputs or 'constants'} to {outputs}. */"


def describe_ports(
    name: str, data: bytes, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> str:
    """Return the macros that give a model's hash, and its inputs' and outputs' form."""
    return render(
        "ports.h",
        NAME=name.upper(),
        crc=f"0x{zlib.crc32(data):08x}u",
        ports={"INPUT": inputs, "OUTPUT": outputs},
        comment=comment,
    )
