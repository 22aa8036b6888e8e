"""Convolutions and dense layers for the DSP extension, whose SMLAD adds two products of int16.

Two pixels share each load of weights. Their windows are first widened to int16, once for all
channels. A pixel without a partner is widened as it is read.
"""

from dataclasses import dataclass, replace

import numpy as np

from microtwin.codegen.emitters.tuned.assembly import assembly
from microtwin.codegen.emitters.tuned.dsp_endings import (
    Ending,
    plain_sums,
    requantized_sums,
    stream,
)
from microtwin.codegen.emitters.tuned.portable import integer_products
from microtwin.codegen.emitters.tuned.products import OutputRow, Products
from microtwin.codegen.emitters.weighted import Sum
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.codegen.rescaling import Sums
from microtwin.codegen.source import render
from microtwin.codegen.text import c_type
from microtwin.interpreter.core.primitives import INT32, Convolution, DType, MatrixProduct, Weighted
from microtwin.schema import Array

_REGISTERS = "stream window w0 w1 x0 x1 first0 first1 first2 first3 second0 second1 second2 second3"
_SHALLOW = 16
"""Below this depth, a padded window is quicker to gather by rows than to widen tap by tap."""


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """The weights of one group of channels after another, as `dsp/multiply.s.jinja` reads them."""

    sums: Sums
    groups: int
    input_bytes: int
    ending: Ending
    is_raw: bool
    """Whether the odd channels' weights need no widening, and their sums are scaled by 256."""
    has_lone_pixels: bool

    @property
    def channels(self) -> int:
        return len(self.sums.bias) // self.groups

    @property
    def pairs(self) -> int:
        """The pairs of products in a sum. Bytes pair up as the even and the odd ones of a word."""
        count = int(self.sums.weights.shape[1])
        last_is_empty = count % 4 == 1 and not self.has_lone_pixels
        return -(-count // 4) * 2 - last_is_empty

    def words(self) -> Array:
        """Return [groups, words]."""
        weights, starts = self.sums.weights, self.ending.starts
        weights = np.pad(weights, ((0, 0), (0, -weights.shape[1] % 4)))
        quads = weights.reshape(len(weights), -1, 2, 2).astype(np.int16)
        pairs = quads.swapaxes(2, 3) if self.input_bytes == 1 else quads
        pairs = pairs.reshape(self.groups, self.channels, -1, 2)[:, :, : self.pairs]
        pairs = np.pad(pairs, ((0, 0), (0, self.channels % 2), (0, 0), (0, 0)))
        even, odd = pairs[:, ::2], pairs[:, 1::2]
        halfwords = (odd << 8) + (even if self.is_raw else even & 255)
        starts = starts.reshape(self.groups, -1).copy()
        starts[:, 1::2] += starts[:, :-1:2] * self.is_raw
        constants = np.split(self.ending.constants, self.groups)
        # The window's size is that of two widened pixels. A kernel for one pixel divides it.
        header = [
            self.channels // 4 * 4 * self.ending.dtype.itemsize,
            self.pairs * 8,
            self.sums.stage.zero_point,
        ]
        streams = []
        for group, words in enumerate(halfwords.astype("<i2")):
            fours = [words[at : at + 2].swapaxes(0, 1) for at in range(0, len(words), 2)]
            streams.append(stream(header, starts[group], fours, constants[group], 4))
        return np.stack(streams)

    def kernel(self, layer: Layer, pixels: int) -> str:
        """Return the function that multiplies the windows of one pixel or of two."""
        return assembly(
            layer,
            "dsp/multiply",
            "const int32_t *stream, const void *window, void *first, void *second",
            _REGISTERS,
            pixels=pixels,
            input_bytes=self.input_bytes,
            is_raw=self.is_raw,
            ending=self.ending,
            counts=[n for n in (4 * (self.channels > 3), self.channels % 4) if n],
            steps=self.pairs * pixels // 2,
            unrolled=pixels if layer.target.small else 8 * pixels,
        )

    def work(self, pixels: int, calls: float) -> dict[str, float]:
        """Return the counts for so many calls of a kernel, which all its callers share."""
        outputs, kind = calls * self.channels, "raw" if self.is_raw else "plain"
        return {
            f"dsp {kind} products of {pixels}": outputs * self.pairs,
            f"dsp {self.ending.kind} outputs of {pixels}": outputs,
            "dsp multiply": calls,
        }


def pack(
    layer: Layer, sums: Sums, groups: int, input_bytes: int, has_lone_pixels: bool, finishes: bool
) -> PackedWeights:
    """Choose the quickest exact kernel. Unless it `finishes`, it gives its caller int32 sums."""
    is_odd = np.arange(len(sums.bias)) % (len(sums.bias) // groups) % 2 == 1
    # 256 * -128 leaves no room in a halfword for a negative weight beside it.
    overflows = (sums.weights[is_odd] == -128) & (sums.weights[np.roll(is_odd, -1)] < 0)
    choices = [False] if overflows.any() else [True, False]
    for requantizes in [True, False] if finishes else [False]:
        for is_raw in choices:
            bits = is_odd * is_raw * 8
            ending = requantized_sums(layer, sums, bits) if requantizes else plain_sums(sums, bits)
            if ending:
                return PackedWeights(sums, groups, input_bytes, ending, is_raw, has_lone_pixels)
    raise NotCompiled("has sums beyond int32")


def finish_in_c(products: Products) -> tuple[dict[str, Argument | int], dict[str, str]]:
    """Return the arguments and options with which a template requantises plain sums."""
    sums, layer = products.sums, products.layer
    total = Sum(layer, replace(products.total, bias=sums.bias, requantization=sums.stage))
    result = total.result(layer.output.dtype)
    return total.arguments, {"result": result, "total_type": total.type}


@emits(Convolution, "dsp")
@emits(MatrixProduct, "dsp")
def emit_dsp_convolution(primitive: Weighted, layer: Layer) -> None:
    products = integer_products(primitive, layer)
    columns = products.window.columns.output
    rows = products.output_rows(2 if columns == 1 else 1)
    has_lone_pixels = bool(rows[1].when if len(rows) == 2 else columns % 2)
    # Layers that share weights also share a stream that holds nothing else.
    packed = pack(
        layer,
        products.sums,
        products.groups,
        products.data.dtype.itemsize,
        has_lone_pixels or layer.target.small,
        finishes=not products.shares_weights,
    )
    convolve = _Convolver(products, packed)
    if len(rows) == 2:
        steps = layer.loop.iterations
        convolve(rows, 0, 1, rows[1].when, 1 - has_lone_pixels / steps)
        if has_lone_pixels:
            convolve(rows[:1], 0, 1, f"row == {steps - 1}", 1 / steps)
        return
    if columns > 1:
        convolve(rows * 2, 0, columns - columns % 2)
    if has_lone_pixels:
        convolve(rows, columns - 1, columns)


class _Convolver:
    """Calls the kernel for some columns of one row, or for the only column of two."""

    def __init__(self, products: Products, packed: PackedWeights) -> None:
        self._products, self._packed = products, packed
        words = packed.words()
        self._stream = products.layer.constant("stream", words)
        self._group_words = words.shape[1]
        self._scratch_start = products.layer.loop.scratch

    def __call__(
        self, rows: list[OutputRow], first: int, end: int, when: str = "", share: float = 1
    ) -> None:
        products, packed, pixels = self._products, self._packed, len(rows)
        layer, window, dtype = products.layer, products.window, products.data.dtype
        axis, (_, height, width, depth) = window.columns, products.filters.shape
        count, small = height * width * depth, layer.target.small
        at_side = first * axis.stride < axis.pad_before or (
            (end - 1) * axis.stride + axis.effective_kernel_size > axis.pad_before + axis.input
        )
        is_padded = at_side or bool(window.rows.pad_before or window.rows.pad_after)
        is_dense = products.groups == 1 and axis.dilation == 1
        taps = width if is_dense and not at_side else 1
        if pixels == 1:
            gathers = is_padded or taps * depth != count or count % 4 > 0
        else:
            gathers = taps * depth % 4 > 0 or (taps < width and is_dense and depth < _SHALLOW)
        length = -(-count // 4) * 4
        words = (length if gathers else taps * depth) * dtype.itemsize // 4
        # The calls of an iteration share their scratch.
        used, layer.loop.scratch = layer.loop.scratch, self._scratch_start
        arguments: dict[str, Argument | int] = {
            "rows": rows[0].rows,
            "output": rows[0].output,
            "stream": self._stream,
            "window": layer.scratch(np.dtype(np.uint32), length * (pixels - 1)),
            "gathered": layer.scratch(dtype, length * pixels * gathers),
            "padding": products.padding(width * depth if is_dense else depth),
            **products.shape,
            "first_column": first,
            "end_column": end,
            "taps": taps,
            "products": length,
            "words": words,
            "group_words": self._group_words,
        }
        is_upright = rows[0] is not rows[-1]
        arguments |= {"next_rows": rows[-1].rows, "next_output": rows[-1].output}
        options = {"result": ""}
        if packed.ending.kind == "sums":
            finishing, options = finish_in_c(products)
            arguments |= finishing | {"totals": layer.scratch(INT32, packed.channels * pixels)}
        layer.loop.scratch = max(used, layer.loop.scratch)
        calls = share * products.groups * (end - first) / (1 if is_upright else pixels)
        runs = height * width / (width if gathers and is_dense else taps)
        work = packed.work(pixels, calls) | {
            "widened": calls * count * (pixels - 1),
            "gathered": calls * count * pixels * gathers,
            "gathered_run" if gathers else "widened_run": calls * runs * pixels,
            "finished": calls * pixels * packed.channels * bool(options["result"]),
        }
        layer.call(
            "dsp/convolution",
            arguments,
            when=when,
            fails="",
            work=work,
            pixels=pixels,
            type=c_type(dtype),
            gathers=gathers,
            is_dense=is_dense,
            is_padded=is_padded,
            is_upright=is_upright,
            counts_words=small,
            widen=_widen(layer, dtype, 0 if small else words),
            multiply=packed.kernel(layer, pixels),
            **options,
        )


def _widen(layer: Layer, dtype: DType, words: int) -> str:
    """Return the function that widens so many words, or else a number that its caller gives."""
    parameters = ["uint32_t *to", "const void *first", "const void *second"]
    return layer.source.function(
        "widen",
        "static inline uint32_t *",
        parameters + ["int words"] * (not words),
        render("dsp/widen.c", source=layer.source, dtype=dtype, words=words),
    )
