"""The emitter for a slice whose start is computed at run time."""

from math import prod

from microtwin.codegen import nests
from microtwin.codegen.layer import Layer, emits
from microtwin.interpreter.core.primitives import DynamicSlice


@emits(DynamicSlice)
def emit_dynamic_slice(primitive: DynamicSlice, layer: Layer) -> None:
    data, output = layer.input(0), layer.output
    whole, part = data.tensor.shape, output.tensor.shape
    nest = nests.Nest(nests.merged(nests.broadcast(part, [whole, part])), ["input", "output"])
    arrays = {"input": layer.read(data), "starts": layer.read(layer.input(1))}
    arguments = {name: rows.at() for name, rows in arrays.items()}
    layer.call(
        "dynamic_slice",
        {**arguments, "output": layer.write(output).at(), **nest.shape},
        fails="a slice reaches outside its input",
        work={"element": output.size},
        nest=nest,
        axes=[(extent - part[axis], prod(whole[axis + 1 :])) for axis, extent in enumerate(whole)],
    )
