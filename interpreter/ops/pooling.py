"""AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D. Padding counts in none of them."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.primitives import Window
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.output_stage import (
    OutputStage,
    fused_activation,
    output_stage,
)
from microtwin.interpreter.ops.common.scale_quirks import report_copied_scale
from microtwin.interpreter.ops.common.window import configure_window
from microtwin.schema import Array, Op

_SCALE_TOLERANCE = 1e-6
_STEP_COST = 10
"""In multiply-adds, which run in far faster kernels."""


@dataclass(frozen=True, slots=True, eq=False)
class Pool:
    window: Window
    stage: OutputStage
    """Only clamps: a pool never rescales."""
    counts: Array
    """[output rows, output columns, 1]: the real inputs under each window."""

    def fold(self, operation: np.ufunc, image: Array, neutral: float = 0) -> Array:
        """Down the columns, then along the rows: a window costs only its height plus width."""
        image = self.window.pad(image, neutral)
        for position, axis in ((1, self.window.rows), (2, self.window.columns)):
            lines = np.moveaxis(image, position, 0)
            if axis.kernel_size <= axis.output:
                folded = np.full_like(lines[: axis.output], neutral)
                for tap in range(axis.kernel_size):
                    operation(folded, lines[tap :: axis.stride][: axis.output], out=folded)
            else:
                windows = (lines[i * axis.stride :][: axis.kernel_size] for i in range(axis.output))
                folded = np.stack(
                    [operation.reduce(x, 0, x.dtype, initial=neutral) for x in windows]
                )
            image = np.moveaxis(folded, 0, position)
        return image


@configures(Op.L2_POOL_2D, types=["float32 -> float32"], traits=Trait.WINDOWED)
@configures(
    Op.AVERAGE_POOL_2D,
    Op.MAX_POOL_2D,
    types=each("T -> T", "float32 int8 int16"),
    extra_types=["uint8 -> uint8"],
    traits=Trait.WINDOWED | Trait.KEEPS_SCALE,
)
def configure_pool(node: Node) -> Pool:
    data, options = node.input(0, rank=4), node.options
    taps = options.filter_height, options.filter_width
    window = configure_window(node, taps, data.shape[3], weighted=False)
    rows, columns = window.rows, window.columns
    steps = node.output.size * (
        rows.kernel_size * columns.span // columns.output + columns.kernel_size
    )
    node.graph.limits.enforce("multiply_adds", _STEP_COST * steps, "its cost", node.location())
    _check_same_quantization(node)
    counts = np.outer(window.rows.counts(), window.columns.counts())[:, :, None]
    counts = counts.astype(np.float32 if data.type == "float32" else np.int32)
    return Pool(window, output_stage(node), counts)


def _check_same_quantization(node: Node) -> None:
    if node.output.type == "float32":
        return
    (scale, zero_point), (output_scale, output_zero_point) = (
        node.quantization(tensor) if tensor.quantization else (0.0, 0)
        for tensor in (node.input(0), node.output)
    )
    difference = float(abs(np.float32(scale) - np.float32(output_scale)))
    if difference <= _SCALE_TOLERANCE and zero_point == output_zero_point:
        report_copied_scale(node)
        if fused_activation(node) and not output_scale:
            message = "has no scale, without which TFLM's activation gives garbage"
            node.tflm_misbehaves("missing-scale", message, node.output, "Quantise it")
        return
    node.tflm_refuses(
        "unequal-scales",
        f"has the scale {output_scale:g} and zero point {output_zero_point}, "
        f"but TFLM needs the input's {scale:g} and {zero_point}",
        node.output,
        "Give the pool's output the quantisation of its input",
    )


@executes(Op.AVERAGE_POOL_2D)
def average_pool_2d(pool: Pool, io: Operands) -> None:
    counts = pool.counts
    sums = pool.fold(np.add, io.inputs[0].astype(counts.dtype, copy=False))
    if counts.dtype.kind == "f":
        pool.stage.store(sums / counts, io.output)
    else:  # Ties go away from zero.
        pool.stage.store(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts), io.output)


@executes(Op.MAX_POOL_2D)
def max_pool_2d(pool: Pool, io: Operands) -> None:
    image = io.inputs[0]
    # Unlike np.maximum, fmax passes over NaN, as TFLM does.
    pool.stage.store(pool.fold(np.fmax, image, pool.stage.low), io.output)


@executes(Op.L2_POOL_2D)
def l2_pool_2d(pool: Pool, io: Operands) -> None:
    squares = pool.fold(np.add, np.square(io.inputs[0]))
    pool.stage.store(np.sqrt(squares / pool.counts), io.output)
