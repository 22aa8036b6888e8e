"""TFLM_DECODE, which expands compressed weights.

Each output has two constant inputs: a stream of bits, highest first, and an ancillary tensor with a
header and a table. TFLM expands them into the arena on every run; here that is worked out once.
"""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core import Node, configures
from microtwin.interpreter.core.primitives import Constant
from microtwin.interpreter.ops.common import checks
from microtwin.schema import Array, Tensor

_HEADER_BYTES = 16
_SCHEME, _HEADER_VERSION, _SCHEME_VERSION, _PARAMETERS, _TABLE_LENGTH = 0, 1, 4, 5, 6


@dataclass(frozen=True, slots=True)
class _Compressed:
    node: Node
    stream: memoryview
    ancillary: memoryview
    output: Tensor

    def require(self, condition: object, message: str) -> None:
        self.node.require(condition, f"cannot be decoded: {message}", self.output)

    def bits(self, count: int) -> Array:
        found = 8 * len(self.stream)
        self.require(count <= found, f"it needs {count} bits, but the stream has {found}")
        return np.unpackbits(np.frombuffer(self.stream, np.uint8), count=count)

    def table(self, dtype: np.dtype[np.generic]) -> Array:
        count = (len(self.ancillary) - _HEADER_BYTES) // dtype.itemsize
        entries = np.frombuffer(self.ancillary, dtype, count, _HEADER_BYTES)
        return entries.view(np.uint8) != 0 if dtype.kind == "b" else entries

    def channels(self) -> Array:
        """Return the channel of each element, in a shape that broadcasts to the output's."""
        found, shape = self.output.quantization, self.output.shape
        if found is None or not found.has_zero_points:
            return np.zeros((), int)
        if not found.per_channel:
            if found.axis:
                message = "TFLM needs a quantized_dimension of 0 here"
                self.node.tflm_refuses("decode-axis", message, self.output)
            return np.zeros((), int)
        self.require(
            shape and found.axis in (0, len(shape) - 1) and shape[found.axis] == len(found.scales),
            "its scales must run along its first or last axis",
        )
        return np.arange(len(found.scales)).reshape(-1, *[1] * (len(shape) - 1 - found.axis))


def _look_up(source: _Compressed) -> Array:
    """Decode indices of 1 to 7 bits into a table for each channel."""
    output, width = source.output, source.ancillary[_PARAMETERS] & 7
    source.require(width, "its indices have no bits")
    bits = source.bits(output.size * width).reshape(output.size, width)
    indices = (np.packbits(bits, axis=1) >> (8 - width)).reshape(output.shape)
    entries = source.channels() * source.ancillary[_TABLE_LENGTH] + indices
    table = source.table(output.dtype)
    source.require(entries.max(initial=-1) < len(table), "an index lies beyond the table")
    return np.asarray(table[entries])


def _unprune(source: _Compressed) -> Array:
    """Decode bits: a set one stands for the table's next value, a clear one for the zero point."""
    output, found = source.output, source.output.quantization
    kept = source.bits(output.size).view(bool).reshape(output.shape)
    table, count = source.table(output.dtype), np.count_nonzero(kept)
    source.require(count <= len(table), f"it needs {count} values, but the table has {len(table)}")
    values = np.zeros(output.shape, output.dtype)
    if found:
        source.require(output.type == "int8" or not found.zero_points.any(), "it has a zero point")
        values[...] = found.zero_points[source.channels()].astype(output.dtype)
    values[kept] = table[:count]
    return values


def _expand_huffman(source: _Compressed) -> Array:
    """Decode codes a few bits at a time, through nested tables of 16-bit or 32-bit entries.

    From the top, an entry has a flag, a count of 4 bits, and a value. With the flag, the value is
    the symbol, and the count says how many of the bits just read were its code. Without it, the
    next table starts that far after the entry, and is indexed by count + 1 bits.
    """
    output, parameters = source.output, source.ancillary[_PARAMETERS]
    entry_bits, first_width = 32 if parameters & 1 else 16, (parameters >> 4) + 1
    fits = output.type == "int8" or (output.type, entry_bits) == ("int16", 32)
    source.require(fits, f"a Huffman table of {entry_bits} bits cannot give {output.type}")
    table = source.table(np.dtype(f"u{entry_bits // 8}")).tolist()
    stream = bytes(source.stream) + bytes(3)
    end = 8 * len(source.stream)
    value_bits = entry_bits - 5
    symbols: list[int] = []
    position = code_start = base = 0
    width, size = first_width, output.size
    while len(symbols) < size and position < end:
        window = int.from_bytes(stream[position >> 3 : (position >> 3) + 3])
        at = base + (window >> (24 - (position & 7) - width) & ((1 << width) - 1))
        if at >= len(table):
            break
        head, value = divmod(table[at], 1 << value_bits)
        if head < 16:
            position, base, width = position + width, at + value, head + 1
            continue
        position, base, width = position + min(head - 16, width), 0, first_width
        # A code of no bits is the only one, and repeats for ever.
        symbols += [value] * (1 if position > code_start else size - len(symbols))
        code_start = position
    source.require(len(symbols) == size and position <= end, "its codes or its table end too early")
    return np.array(symbols, np.int32).astype(output.dtype).reshape(output.shape)


_SCHEMES = {0: _look_up, 1: _expand_huffman, 2: _unprune}


@configures("TFLM_DECODE", types=["any, any... -> float32|int8|int16|int32|int64|bool..."])
def configure_decode(node: Node) -> Constant:
    outputs = node.outputs
    node.require(len(node.inputs) == 2 * len(outputs), "needs two inputs for each output")
    node.require(all(-1 not in t.shape for t in outputs), "has an output with an open shape")
    checks.limit_working_memory(node, sum(8 * output.size for output in outputs))
    return node.fold(*(_expand(node, *pair) for pair in enumerate(outputs)))


def _expand(node: Node, position: int, output: Tensor) -> Array:
    stream, ancillary = node.input(2 * position).data, node.input(2 * position + 1).data
    if stream is None or ancillary is None:
        raise node.error("must be decoded from two stored constants", output)
    source = _Compressed(node, stream, ancillary, output)
    source.require(len(ancillary) >= _HEADER_BYTES, "its header is cut short")
    scheme = ancillary[_SCHEME]
    versions = (ancillary[_HEADER_VERSION], ancillary[_SCHEME_VERSION])
    source.require(scheme in _SCHEMES, f"its scheme {scheme} is not lookup, Huffman or pruning")
    source.require(versions == (1, 1), f"its versions are {versions}, but only 1 is known")
    return _SCHEMES[scheme](source)
