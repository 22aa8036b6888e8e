"""From a configured graph to layers whose statements are written, but whose rows have no place."""

from dataclasses import dataclass, replace
from math import prod

from microtwin.codegen import emitters  # noqa: F401  (fills EMITTERS)
from microtwin.codegen.channels import drop_channels
from microtwin.codegen.emitters.state import CustomCall, InputRows
from microtwin.codegen.fusion import fuse
from microtwin.codegen.layer import EMITTERS, COperand, Layer, NotCompiled, Target, private_operand
from microtwin.codegen.memory import Loop, Storage
from microtwin.codegen.source import Source
from microtwin.interpreter import (
    Cause,
    Finding,
    Graph,
    Kernel,
    Node,
    UserKernel,
    Verdict,
    unsupported_model,
)
from microtwin.interpreter.core.primitives import (
    AssignVariable,
    CallOnce,
    CallSubgraph,
    CircularBuffer,
    Deferred,
    If,
    Map,
    Primitive,
    ReadVariable,
    Reshape,
    While,
    Windowed,
)
from microtwin.schema import Limits, Model, Shape, Tensor
from microtwin.static_alloc import TensorKey

_UNDER_TFLM = "Run the model under TFLM, with `microtwin export`"
_UNROLL = "Unroll the loop with `microtwin fix`, or convert with `unroll=True`"
_REFUSALS: dict[type[Primitive], tuple[str, str]] = {
    If: ("control flow is not compiled", _UNDER_TFLM),
    CallSubgraph: ("control flow is not compiled", "Inline it with `microtwin fix`"),
    While: ("control flow is not compiled", _UNROLL),
    Deferred: ("has a shape or an axis that is computed at run time", "Make that input a constant"),
}
_NO_EMITTER = "the signal operators are not compiled", "Compile the network without its front end"
_TYPES = {"bool", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"}


def graph_for_compiling(model: Model, arithmetic: str, limits: Limits) -> Graph:
    """Configure a model. A custom operator needs no kernel here, since the firmware supplies it."""

    class Supplied(Kernel):
        pass

    graph = Graph(model, arithmetic=arithmetic, limits=limits)
    unsupported = graph.findings_of(Verdict.UNSUPPORTED)
    names = {str(f.location.opcode) for f in unsupported if f.cause == Cause.CUSTOM}
    if names:
        supplied = dict.fromkeys(names, Supplied)
        graph = Graph(model, arithmetic=arithmetic, limits=limits, custom_ops=supplied)
    return graph


@dataclass(frozen=True, eq=False)
class Lowered:
    layers: list[Layer]
    inputs: list[COperand]
    outputs: list[COperand]

    @property
    def storages(self) -> list[Storage]:
        operands = [*self.inputs, *self.outputs]
        operands += [rows.operand for layer in self.layers for rows in layer.views]
        return list(dict.fromkeys(x.storage for x in operands if x.storage))


def natural_row(shape: Shape) -> int:
    """Return the elements in an image's row, or in the like of it for another rank."""
    axis = 2 if len(shape) > 3 else 1
    while axis < len(shape) - 1 and prod(shape[:axis]) == 1:
        axis += 1
    return max(prod(shape[axis:] if len(shape) > 1 else shape), 1)


class Lowering:
    """Raises an UnsupportedModelError from `run` that lists all that cannot be compiled."""

    def __init__(self, graph: Graph, source: Source, target: Target, prefix: str) -> None:
        self._graph, self._source, self._target, self._prefix = graph, source, target, prefix
        self._operands: dict[int, COperand] = {}
        self._variables = {
            handle: private_operand(f"variable{handle}", initial, is_state=True)
            for handle, initial in graph.state.resources.items()
        }
        self._refusals = graph.findings_of(Verdict.UNSUPPORTED)

    def run(self, input_rows: bool, drops_channels: bool) -> Lowered:
        graph, main = self._graph, self._graph.model.subgraphs[self._graph.entry]
        self._raise_refusals()
        inputs = [self._operand(main.tensors[index]) for index in main.inputs]
        outputs = [self._operand(main.tensors[index]) for index in main.outputs]
        for output in outputs if graph.may_end_early else ():
            if output.storage and output.storage.initial is None and output not in inputs:
                output.storage.initial = bytes(output.storage.nbytes)
        layers: list[Layer] = []
        for node in graph.nodes[graph.entry]:
            if isinstance(node.primitive, CallOnce):
                self._initialise(node, node.primitive.subgraph, layers)
            elif not node.folded:
                layers.append(self._layer(node))
        layers = _live(fuse(layers, graph, self._operands), outputs)
        if drops_channels:
            drop_channels(layers, outputs)
        for position, operand in enumerate(inputs):
            assert operand.storage
            readers = [index for index, layer in enumerate(layers) if operand in layer.inputs]
            operand.storage.is_input = not input_rows
            if not input_rows:
                operand.row = _row_wanted(operand, layers)
            elif operand.size and (readers or operand in outputs):
                layers.insert(
                    min(readers, default=0), self._new(None, InputRows(position), [], [operand])
                )
        emitted = []
        for layer in layers:
            is_empty = not any(output.size for output in layer.outputs) and bool(layer.outputs)
            if not (_make_alias(layer) or is_empty) and (done := self._emit(layer)):
                emitted.append(done)
        self._raise_refusals()
        for output in outputs:
            if output.storage:
                output.storage.is_output = True
        return Lowered(emitted, inputs, outputs)

    def _operand(self, tensor: Tensor) -> COperand:
        if tensor.index not in self._operands:
            graph, name = self._graph, f"tensor{tensor.index}"
            values = graph.known(graph.entry, tensor.index)
            initial = graph.variables.get(TensorKey(graph.entry, tensor.index))
            storage = Storage(name, tensor.nbytes, tensor.dtype.itemsize)
            storage.initial = None if initial is None else initial.tobytes()
            is_constant = values is not None and initial is None
            operand = COperand(name, tensor, storage, row=natural_row(tensor.shape))
            if is_constant:
                operand.storage, operand.values = None, values
            self._operands[tensor.index] = operand
        return self._operands[tensor.index]

    def _new(
        self,
        node: Node | None,
        primitive: Primitive,
        inputs: list[COperand | None],
        outputs: list[COperand],
    ) -> Layer:
        return Layer(node, primitive, inputs, outputs, self._source, self._target, self._prefix)

    def _layer(self, node: Node) -> Layer:
        primitive = node.primitive
        inputs = [self._operand(tensor) if tensor else None for tensor in node.operands]
        outputs = list(map(self._operand, node.outputs))
        if isinstance(primitive, UserKernel):
            primitive = CustomCall(node.name)
        elif isinstance(primitive, ReadVariable | AssignVariable) and primitive.handle is not None:
            reads = isinstance(primitive, ReadVariable)
            value, variable = (
                node.output if reads else node.input(1),
                self._variables[primitive.handle],
            )
            assert variable.storage
            variable.storage.alignment = max(variable.storage.alignment, value.dtype.itemsize)
            if reads:
                inputs = [variable]
            else:
                inputs, outputs = inputs[1:], [variable]
            primitive = Reshape()
        return self._new(node, primitive, inputs, outputs)

    def _initialise(self, call: Node, subgraph: int, earlier: list[Layer]) -> None:
        """Make what CALL_ONCE assigns the variables' initial values."""
        touched = {x for layer in earlier for x in (*layer.inputs, *layer.outputs)}
        for node in (node for node in self._graph.nodes[subgraph] if not node.folded):
            handle = node.primitive.handle if isinstance(node.primitive, AssignVariable) else None
            values = None if handle is None else node.known(1)
            if handle is None or values is None or self._variables[handle] in touched:
                return self._refuse(
                    call, "does more than set variables before their use", _UNDER_TFLM
                )
            storage = self._variables[handle].storage
            assert storage
            storage.initial = values.tobytes()
        return None

    def _emit(self, layer: Layer) -> Layer | None:
        """Return the layer as the first emitter that takes it wrote it."""
        primitive = layer.primitive
        message, fix = _REFUSALS.get(type(primitive), _NO_EMITTER)
        if odd := [
            x
            for x in (*layer.inputs, *layer.outputs)
            if x and x.storage and x.tensor.type not in _TYPES
        ]:
            message, fix = f"has the type {odd[0].tensor.type}, which is not compiled", _UNDER_TFLM
        for core in () if odd else (self._target.core, None):
            for emitter in (
                e for kind in type(primitive).__mro__ for e in EMITTERS.get((kind, core), ())
            ):
                fresh = replace(layer, loop=Loop(), lines=[], views=[], written=[], calls=[])
                try:
                    emitter(primitive, fresh)
                except NotCompiled as reason:
                    message, fix = reason.message, reason.fix or _UNDER_TFLM
                else:
                    return fresh
        assert layer.node
        self._refuse(layer.node, message, fix)
        return None

    def _refuse(self, node: Node, message: str, fix: str) -> None:
        self._refusals.append(
            Finding(Verdict.UNSUPPORTED, Cause.OPERATOR, node.location(), message, fix)
        )

    def _raise_refusals(self) -> None:
        if self._refusals:
            raise unsupported_model(self._graph.model.source, self._refusals)


def _is_state(operand: COperand | None) -> bool:
    return bool(operand and operand.storage and operand.storage.initial is not None)


def _live(layers: list[Layer], outputs: list[COperand]) -> list[Layer]:
    """Return the layers without those whose results nothing reads."""
    needed: set[COperand | None] = set(outputs)
    kept = []
    for layer in reversed(layers):
        has_effects = isinstance(layer.primitive, CustomCall | CircularBuffer | If | While)
        has_state = any(map(_is_state, [*layer.inputs, *layer.outputs]))
        if has_effects or has_state or needed.intersection(layer.outputs):
            needed.update(layer.inputs)
            kept.append(layer)
    return kept[::-1]


def _make_alias(layer: Layer) -> bool:
    """Let a reshape's output share its input's bytes, unless either is state."""
    if not isinstance(layer.primitive, Reshape) or not layer.input(0).storage:
        return False
    source, output = layer.input(0), layer.output
    if _is_state(source) or _is_state(output):
        return False
    output.storage, output.row = source.storage, source.row
    return True


def _row_wanted(operand: COperand, layers: list[Layer]) -> int:
    """Return the rows in which to read an input: those of the image that a flat one becomes."""
    for layer in layers:
        if operand in layer.inputs:
            if not isinstance(layer.primitive, Reshape | Map) or layer.output.size != operand.size:
                if isinstance(layer.primitive, Windowed):
                    shape = operand.tensor.shape
                    return layer.primitive.window.columns.input * shape[-1]
                break
            operand = layer.output
    return natural_row(operand.tensor.shape)
