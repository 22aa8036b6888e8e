"""QUANTIZE of floats, with which a model that takes floats starts."""

from collections.abc import Callable

import numpy as np

from microtwin.codegen import nests
from microtwin.codegen.emitters.tuned import helium
from microtwin.codegen.emitters.tuned.helium_maps import map_rows
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.codegen.text import c_type
from microtwin.interpreter.core.primitives import Evaluator, Quantize
from microtwin.schema import Array, integer_range

_INFINITY = 0x7F800000


def _floats(keys: Array) -> Array:
    """Return the floats whose bits, with the magnitude inverted if negative, are these integers."""
    return np.asarray(np.where(keys < 0, keys ^ 0x7FFFFFFF, keys).astype(np.int32).view(np.float32))


def _least(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the least keys from low to high whose floats pass a monotone test, or else high."""
    with np.errstate(all="ignore"):
        while (low < high).any():
            middle = low + high >> 1
            passes = holds(_floats(middle)) | (low == high)
            low, high = np.where(passes, low, middle + 1), np.where(passes, middle, high)
    return low


@emits(Quantize)
def emit_quantize(primitive: Quantize, layer: Layer) -> None:
    """Without an FPU, a search among the floats at which the output steps beats one division."""
    dtype, scale, evaluate = layer.output.dtype, primitive.scale, Evaluator(primitive.expression)
    (low, high), target = integer_range(dtype), layer.target
    if not 0 < scale < np.inf or (dtype.itemsize > 1 and not target.has_fpu):
        raise NotCompiled("has an unusual scale, or too many steps")
    arrays, loops = map_rows(primitive, layer)
    count, overflow = nests.count(loops), int(evaluate(np.array([np.inf], np.float32))[0])
    numbers = {"zero_point": primitive.zero_point, "low": low, "high": high, "overflow": overflow}
    if not target.has_fpu:
        ends = np.array([0]), np.array([_INFINITY])
        [limit] = _least(lambda x: x / np.float32(scale) >= 2.0**31, *ends)
        outputs = np.arange(low, high + 1)
        steps = _least(lambda x: evaluate(x) >= outputs, *np.outer([-limit, limit], [1] * 256))
        numbers |= {"count": count, "limit": int(limit)}
        arrays["steps"] = layer.constant("steps", steps.astype(np.int32))
        layer.call(
            "tuned/quantize_by_search",
            arrays | numbers,
            work={"element": count},
            type=c_type(dtype),
        )
    elif target.core == "helium":
        numbers["scale"] = int(np.float32(scale).view(np.int32))
        arrays["length"] = Argument("int", str(count))
        work = {"vector": -(-count // 4)}
        helium.call(layer, "quantize", "limit", arrays | numbers, work, size=dtype.itemsize)
    else:
        arguments = arrays | numbers | {"count": count}
        layer.call(
            "tuned/quantize", arguments, work={"element": count}, scale=scale, type=c_type(dtype)
        )
