"""Element-wise layers in Helium assembly: ADD, SUB, MUL, tables and QUANTIZE."""

import numpy as np

from microtwin.codegen import nests
from microtwin.codegen.emitters.maps import Leaves
from microtwin.codegen.emitters.tuned.helium import call, pointer
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.codegen.nests import Dimension
from microtwin.codegen.rescaling import fit_plane
from microtwin.interpreter.core.primitives import Map, QuantizedBinary


def map_rows(primitive: Map, layer: Layer) -> tuple[dict[str, Argument], list[Dimension]]:
    """Set the layer's loop, and return an iteration's arrays and the loops over them."""
    shape = np.broadcast_shapes(*primitive.shapes)
    leaves = Leaves(layer, primitive.shapes, primitive.expression)
    outer, inner = nests.split(nests.broadcast(shape, [*leaves.shapes, shape]), leaves.row)
    return leaves.arguments(outer, inner), nests.merged(inner)


@emits(Map, "helium")
def emit_table(primitive: Map, layer: Layer) -> None:
    table = primitive.table
    if table is None or table.itemsize > 1 or primitive.failure:
        raise NotCompiled("is not a table of bytes")
    arrays, loops = map_rows(primitive, layer)
    data, output = map(pointer, arrays.values())
    arguments = {"input": data, "output": output, "table": pointer(layer.constant("table", table))}
    count = nests.count(loops)
    arguments["length"] = Argument("int", str(count))
    call(layer, "table", "", arguments, {"vector": -(-count // 16)}, is_shared=False)


@emits(QuantizedBinary, "helium")
def emit_binary(primitive: QuantizedBinary, layer: Layer) -> None:
    """The kernel loops over runs, within which an input advances or stays."""
    stage, types = primitive.requantization, primitive.expression.inputs()
    if [*types.values(), layer.output.dtype] != [np.int8] * 3 or not stage.multiplier:
        raise NotCompiled("is not int8")
    numbers = {"low": int(stage.low), "high": int(stage.high)}
    is_single = stage.multiplier.rounding == "single"
    if primitive.operation == "multiply":
        mantissa, shift = stage.multiplier.numbers()
        left = max(shift + is_single, 0)
        if left > 14 or shift < -31 or any(x.multiplier for x in primitive.scalings):
            raise NotCompiled("has an extreme multiplier")
        first, second = (-x.zero_point for x in primitive.scalings)
        numbers |= {"first": first, "second": second, "offset": stage.zero_point, "left": left}
        numbers |= {"mantissa": mantissa, "shift": shift - left}
    elif plane := fit_plane(primitive):
        numbers |= {"first": plane.slopes[0], "second": plane.slopes[1], "offset": plane.offset}
        numbers["shift"] = -plane.shift
    else:
        raise NotCompiled("fits no plane")
    arrays, loops = map_rows(primitive, layer)
    *more, outer, run = [Dimension(1, (1, 1, 1))] * (2 - len(loops)) + loops
    if more or len(arrays) != 3:
        raise NotCompiled("broadcasts along several axes")
    positions = [list(arrays).index(name) for name in ("input0", "input1")]
    for name, position in zip(("lhs", "rhs"), positions, strict=True):
        numbers[f"{name}_step"] = outer.strides[position]
    call(
        layer,
        "binary",
        "x y to first second offset shift",
        {
            "lhs": arrays["input0"],
            "rhs": arrays["input1"],
            "output": arrays["output"],
            "runs": Argument("int", str(outer.extent)),
            "length": run.extent,
            **numbers,
        },
        {"run": outer.extent, primitive.operation: outer.extent * -(-run.extent // 4)},
        advances=[run.strides[position] for position in positions],
        multiplies=primitive.operation == "multiply",
        is_single=is_single,
        shifts_left=numbers.get("left", 0) > 0,
        has_ties=not is_single and numbers["shift"] < 0,
    )
