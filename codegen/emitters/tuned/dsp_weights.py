"""A layer's weights as the DSP extension multiplies them, and the kernel that does."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from microtwin.codegen.emitters.tuned.assembly import assembly
from microtwin.codegen.emitters.tuned.dsp_endings import (
    Ending,
    plain_sums,
    requantized_sums,
    stream,
)
from microtwin.codegen.layer import Layer, NotCompiled
from microtwin.codegen.rescaling import Sums
from microtwin.schema import Array

_REGISTERS = "stream window w0 w1 x0 x1 first0 first1 first2 first3 second0 second1 second2 second3"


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

    @cached_property
    def words(self) -> Array:
        """[groups, words]."""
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
