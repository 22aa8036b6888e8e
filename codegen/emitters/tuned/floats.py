"""Float convolutions, depthwise and dense layers, in C for any core with an FPU.

A tile's sums stay in registers. Each takes its products in the reference's order, the bias last.
"""

from itertools import groupby
from typing import get_args

import numpy as np

from microtwin.codegen.emitters.tuned.products import products_of
from microtwin.codegen.emitters.tuned.tiles import channel_tiles, even_size, interleaved, tiles_of
from microtwin.codegen.layer import Argument, Core, Layer, NotCompiled, emits
from microtwin.interpreter.core.primitives import Convolution, MatrixProduct, Weighted

_DEEP = 16


@emits(Convolution, *get_args(Core))
@emits(MatrixProduct, *get_args(Core))
def emit_floats(primitive: Weighted, layer: Layer) -> None:
    assert isinstance(primitive, Convolution | MatrixProduct)
    products = products_of(primitive, layer)
    products.require("float32")
    # Padding is multiplied here, and zero times infinity is not zero.
    if not layer.target.has_fpu or not np.isfinite(products.filters).all():
        raise NotCompiled("gains nothing from tiles")
    axis, stage, small = products.window.columns, products.total.requantization, layer.target.small
    channels, _, width, depth = products.filters.shape
    is_depthwise = channels == products.groups > 1 and depth == 1
    groups = 1 if is_depthwise else products.groups
    most = 8 if axis.output < 3 else 4
    [row] = products.output_rows()
    weights = interleaved(products.filters.reshape(channels, -1), groups, most)
    arguments: dict[str, Argument | int] = {
        "rows": row.rows,
        "output": row.output,
        "weights": layer.constant("weights", weights),
        "bias": layer.constant("bias", np.asarray(products.total.bias)),
        "padding": products.padding(most if is_depthwise else depth),
        **products.shape,
        "groups": groups,
        "row_weights": width * depth,
    }
    rows = sum(x.stop - x.start for _, x, _ in products.window.rows.overlaps())
    tiles = tiles_of(axis, even_size(axis.output, 4))
    # A deep layer hardly notices the tests for padding, so one kernel serves its whole row.
    tests_all = (small or depth >= _DEEP) and any(x.is_padded for x in tiles)
    for (is_padded, pixels), alike in groupby(
        tiles, lambda x: (x.is_padded or tests_all, x.pixels)
    ):
        kinds = list(alike)
        first, end = kinds[0].first, kinds[-1].end
        taps = 1 if is_padded or products.groups > 1 or axis.dilation > 1 else width
        unrolled = 1 if small else next(n for n in (4, 3, 2, 1) if taps * depth % n == 0)
        for part, size in channel_tiles(channels // groups, most):
            outputs = (end - first) * groups * len(part)
            passes = outputs / (pixels * size) * rows / products.window.rows.output * width
            loads = size + pixels * (size if is_depthwise else 1)
            work = {
                "output": outputs,
                "step": passes * depth * (pixels * size + loads),
                "turn": passes * depth / unrolled,
                "run": passes / taps,
                "padded": passes * pixels * is_padded,
            }
            span = {"first_column": first, "end_column": end, "taps": taps}
            layer.call(
                "tuned/floats",
                arguments | span | {"first_channel": part.start, "end_channel": part.stop},
                work=work,
                pixels=pixels,
                size=size,
                unrolled=unrolled,
                is_padded=is_padded,
                is_depthwise=is_depthwise,
                low=float(stage.low),
                high=float(stage.high),
            )
