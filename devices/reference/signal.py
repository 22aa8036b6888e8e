"""The allocations of TFLM's signal library whose size depends on the node."""

from math import prod

from microtwin.devices.rules import WORD
from microtwin.interpreter import Node
from microtwin.static_alloc import align

_RING_HEADER = 6 * WORD


def _attribute(node: Node, name: str) -> int:
    return int(node.attributes.get(name, 0))


def _ring(samples: int) -> int:
    """A circular buffer keeps its int16 samples twice."""
    return _RING_HEADER + 4 * samples


def _per_row(rows: int, size: int, tables: int) -> list[int]:
    """Tables of a pointer per row, then the rows, each of which is aligned by itself."""
    return [WORD * rows] * tables + [rows * align(size)]


def fft_state(node: Node) -> list[int]:
    """KISS FFT's real transform: two headers, then twiddles and a buffer of complex numbers."""
    half, number = _attribute(node, "fft_length") // 2, 2 * node.output.dtype.itemsize
    keeps_length = node.name == "SignalIrfft" and node.output.type == "float32"
    return [276 + number * (half + half * 3 // 2) + 2 * WORD * keeps_length]


def filter_bank_sums(node: Node) -> list[int]:
    return [8 * (_attribute(node, "num_channels") + 1)]


def noise_estimate(node: Node) -> list[int]:
    return [4 * _attribute(node, "num_channels")]


def stacker_ring(node: Node) -> list[int]:
    frames = (
        1 + _attribute(node, "stacker_left_context") + _attribute(node, "stacker_right_context")
    )
    return [_ring(frames * _attribute(node, "num_channels"))]


def delay_rings(node: Node) -> list[int]:
    *rows, samples = node.input(0).shape
    return _per_row(prod(rows), _ring(samples + _attribute(node, "delay_length")), tables=2)


def framer_rings(node: Node) -> list[int]:
    samples = align(_attribute(node, "frame_size"), _attribute(node, "frame_step"))
    return _per_row(prod(node.input(0).shape[:-1]), _ring(samples), tables=2)


def overlap_frames(node: Node) -> list[int]:
    *rows, _, samples = node.input(0).shape
    return _per_row(prod(rows), samples * node.output.dtype.itemsize, tables=1)
