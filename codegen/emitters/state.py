"""Emitters for what lies outside the model's arithmetic: history, and the firmware's functions."""

import numpy as np

from microtwin.codegen.emitters.copies import copy_whole
from microtwin.codegen.layer import Layer, Rows, emits
from microtwin.codegen.text import identifier, literal
from microtwin.interpreter.core.primitives import CircularBuffer, Primitive

ENDS_EARLY = "ENDS_EARLY"
"""The status with which a layer ends a run that has succeeded."""


class InputRows(Primitive):
    """Asks the firmware for each row of one of the model's inputs."""

    position: int


class CustomCall(Primitive):
    """Calls the firmware's own kernel for a custom operator."""

    name: str

    @property
    def function(self) -> str:
        """The end of the function's name."""
        return f"custom_{identifier(self.name)}"


@emits(CircularBuffer)
def emit_circular_buffer(primitive: CircularBuffer, layer: Layer) -> None:
    data, output = layer.input(0), layer.output
    batches, slots = output.tensor.shape[:2]
    target = layer.write(output).at()
    history = target if primitive.history is None else layer.state("history", primitive.history)
    arguments = {"input": layer.read(data).at(), "history": history}
    layer.call(
        "circular_buffer",
        {**arguments, "batches": batches, "slots": slots, "length": data.size // batches},
    )
    if primitive.history is not None:
        copy_whole(layer, history, target, output.tensor.nbytes)
    if primitive.period > 1:
        runs = layer.state("runs", np.zeros(1, np.int32)).text
        layer.lines += [
            f"if (++*{runs} < {primitive.period}) return {ENDS_EARLY};",
            f"*{runs} = 0;",
        ]


@emits(InputRows)
def emit_input_rows(primitive: InputRows, layer: Layer) -> None:
    output = layer.output
    layer.repeat(output.size // output.row)
    target = layer.write(output, output.row).at().text
    status = layer.error("a row of the input was not delivered")
    layer.lines.append(
        f"if (read_row(context, {primitive.position}, row, {target})) return {status};"
    )


@emits(CustomCall)
def emit_custom_call(primitive: CustomCall, layer: Layer) -> None:
    assert layer.node
    layer.loop.is_barrier = True  # The function may keep state.

    def described(rows: Rows | None) -> str:
        if rows is None:
            return "{NULL, NULL, 0, 0.0f, 0}"
        tensor = rows.operand.tensor
        shape = layer.constant("shape", np.array(tensor.shape, np.int32)).text
        found = tensor.quantization
        numbers = len(tensor.shape), *((found.scale, found.zero_point) if found else (0.0, 0))
        return f"{{(void *){rows.at().text}, {shape}, {', '.join(map(literal, numbers))}}}"

    inputs = [described(layer.read(x) if x else None) for x in layer.inputs]
    outputs = [described(layer.write(x)) for x in layer.outputs]
    layer.lines.append(f"const {layer.prefix}_tensor tensors[] = {{")
    layer.lines += [f"    {text}," for text in [*inputs, *outputs] or [described(None)]] + ["};"]
    options = layer.constant("options", np.frombuffer(layer.node.userdata, np.uint8)).text
    operands = f"tensors, {len(inputs)}, tensors + {len(inputs)}, {len(outputs)}"
    arguments = f"{operands}, {options}, {len(layer.node.userdata)}"
    status = layer.error("a custom operator failed")
    layer.lines.append(f"if ({layer.prefix}_{primitive.function}({arguments}))\n  return {status};")
