"""Vector primitives. Each instruction that is named here stands beside its generic meaning."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from microtwin.interpreter.backends.llvm.codegen import ir
from microtwin.interpreter.backends.llvm.codegen.ir import Like, Value, join, split, where
from microtwin.interpreter.core.primitives import DType
from microtwin.schema import Array


def spans(count: Value) -> Iterator[tuple[Value, int]]:
    """Yield `strips` in the widths that suit 32-bit arithmetic."""
    lanes = ir.current_isa().lanes
    return ir.strips(count, *sorted({4 * lanes, lanes, 8, 4}, reverse=True))


def minimum(a: Like, b: Like) -> Value:
    """Return the lesser. NaN in `a` stays, and NaN in `b` is passed over."""
    a, b = ir.alike(a, b)
    return where(b < a, b, a)


def maximum(a: Like, b: Like) -> Value:
    a, b = ir.alike(a, b)
    return where(b > a, b, a)


def clamp(values: Value, low: Like, high: Like) -> Value:
    return minimum(maximum(values, low), high)


def saturate(values: Value, dtype: DTypeLike) -> Value:
    bounds = np.iinfo(np.dtype(dtype).name)
    return clamp(values, bounds.min, bounds.max).to(dtype)


def apply(name: str, *operands: Like) -> Value:
    """Call a lane-wise intrinsic that every processor has, such as sqrt or sadd.sat."""
    values = ir.alike(*operands)
    return ir.intrinsic(name + ".{}", values[0].dtype, values[0].lanes, *values)


def multiply_add(a: Like, b: Like, c: Like) -> Value:
    """Return a * b + c for floats, fused where the processor can."""
    return apply("fmuladd", a, b, c)


def fold_lanes(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while values.lanes > 1:
        values = combine(*split(values, values.lanes // 2))
    return values


def _register_bits(vector: Value) -> int:
    """Return the width of the x86 instructions that suit this vector, or 0 for generic code."""
    isa, bits = ir.current_isa(), 8 * vector.dtype.itemsize * vector.lanes
    widest = 32 * isa.lanes if isa.has("avx2") and (isa.lanes == 8 or isa.has("avx512bw")) else 0
    return min(widest, bits) if bits >= 256 else 0


def _by_register(name: str, bits: int, dtype: DTypeLike, *operands: Value) -> Value:
    parts = zip(*(split(x, bits // 8 // x.dtype.itemsize) for x in operands), strict=True)
    lanes = bits // 8 // np.dtype(dtype).itemsize
    return join([ir.intrinsic(name, dtype, lanes, *part) for part in parts])


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """Return total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], from int16 to int32."""
    bits = _register_bits(total)
    if bits and ir.current_isa().dot_bytes:
        words = a.view(np.int32), b.view(np.int32)
        return _by_register(f"x86.avx512.vpdpwssd.{bits}", bits, np.int32, total, *words)
    if bits:
        name = "x86.avx512.pmaddw.d.512" if bits == 512 else "x86.avx2.pmadd.wd"
        return total + _by_register(name, bits, np.int32, a, b)
    products = a.to(np.int32) * b.to(np.int32)
    return total + (products[0::2] + products[1::2])


def add_quad_products(total: Value, data: Value, weights: Value) -> Value:
    """Add to total[i] the products of the bytes 4i to 4i + 3, of `Isa.dot_bytes` and int8."""
    if ir.current_isa().has("dotprod"):
        return _by_register("aarch64.neon.sdot.v4i32.v16i8", 128, np.int32, total, data, weights)
    bits = _register_bits(total)
    words = data.view(np.int32), weights.view(np.int32)
    return _by_register(f"x86.avx512.vpdpbusd.{bits}", bits, np.int32, total, *words)


def shifted_product(a: Value, b: Value, offset: Value, bits: int) -> Value:
    """Return (a * b + offset) >> bits of int32, computed in int64. `bits` is at most 32."""
    a, b = ir.alike(a, b)
    register = _register_bits(a)
    if not register:
        return ((a.to(np.int64) * b.to(np.int64) + offset) >> bits).to(np.int32)
    # x86 multiplies only the even lanes into 64 bits, so the odd ones take a second turn.
    lanes = register // 32
    odd_lanes = [lane | 1 for lane in range(lanes)]
    parts = []
    for x, y in zip(split(a, lanes), split(b, lanes), strict=True):
        turns = (x, y), (ir.shuffle(x, x, odd_lanes), ir.shuffle(y, y, odd_lanes))
        even, odd = ((_even(p) * _even(q) + offset) << (32 - bits) for p, q in turns)
        picks = (lane + (lanes if lane % 2 else 1) for lane in range(lanes))
        parts.append(ir.shuffle(even.view(np.int32), odd.view(np.int32), picks))
    return join(parts)


def _even(values: Value) -> Value:
    return (values.view(np.int64) << 32) >> 32


def truncate(reals: Value) -> Value:
    """Convert float32 to int32. What does not fit gives some multiple of 2^16."""
    bits = _register_bits(reals)
    if bits == 256:
        return _by_register("x86.avx.cvtt.ps2dq.256", bits, np.int32, reals)
    if bits == 512:
        unmasked = ir.constant(0, np.int32, 16), ir.constant(-1, np.int16), ir.constant(4, np.int32)
        name = "x86.avx512.mask.cvttps2dq.512"
        return join(
            [ir.intrinsic(name, np.int32, 16, part, *unmasked) for part in split(reals, 16)]
        )
    return clamp(reals, -(2.0**31), 2.0**31 - 2.0**16).to(np.int32)


def saturate_high_halves(words: Value, dtype: DType) -> Value:
    """Return int32 words >> 16, saturated to bytes. Four of the widest registers do best."""
    if _register_bits(words) < 512 or words.lanes != 64:
        return saturate(saturate(words >> 16, np.int16), dtype)
    name = "packsswb" if dtype.kind == "i" else "packuswb"
    halves = split(words.view(np.int16)[1::2], 32)
    packed = _by_register(f"x86.avx512.{name}.512", 512, dtype, *halves)
    eights = packed.view(np.int64)  # Packing takes 8 lanes from each operand in turn.
    return ir.shuffle(eights, eights, [0, 2, 4, 6, 1, 3, 5, 7]).view(dtype)


def any_low_half_under(words: Value, bound: Value) -> Value:
    """Return whether the low 16 bits of some lane are less than the uint32 `bound`, of 16 bits."""
    least, *others = split(words.view(np.uint16), 2 * min(words.lanes, ir.current_isa().lanes))
    for other in others:
        least = minimum(least, other)
    under = least < bound.splat(least.lanes // 2).view(np.uint16)
    return ir.intrinsic("vector.reduce.or.{}", bool, 1, under)


def interleave(streams: Sequence[Value]) -> list[Value]:
    """Interleave four registers of bytes, or two of int16, into words of one lane from each.

    Every processor does this fastest within 128 bits, so the words come in `interleaved_order`.
    """
    if len(streams) == 1:
        return [streams[0]]
    lanes, wider = streams[0].lanes, np.dtype(f"u{2 * streams[0].dtype.itemsize}")
    halves = np.arange(2 * lanes).reshape(2, -1, 2, 16 // wider.itemsize).transpose(2, 1, 3, 0)
    pairs = list(zip(streams[0::2], streams[1::2], strict=True))
    zipped = ([ir.shuffle(a, b, half.ravel()).view(wider) for a, b in pairs] for half in halves)
    return [words for half in zipped for words in interleave(half)]


def interleaved_order(count: int, streams: int, lanes: int) -> Array:
    """Return the lane that each of `count` words from `interleave` holds."""
    return np.arange(count).reshape(-1, lanes // 4, streams, 4).swapaxes(1, 2).ravel()


def pick_bytes(entries: Value, indices: Value) -> Value:
    """Return entries[index] for 16 of each, or 0 from index 128 on. It needs `Isa.picks_bytes`."""
    name = "aarch64.neon.tbl1.v16i8" if ir.current_isa().has("neon") else "x86.ssse3.pshuf.b.128"
    return ir.intrinsic(name, np.uint8, 16, entries, indices)


def table_widths(indices: DType, entries: DType) -> tuple[int, ...]:
    """Return the widths at which `look_up` is fastest."""
    if indices.itemsize == entries.itemsize == 1 and ir.current_isa().picks_bytes:
        return 4 * ir.current_isa().lanes, 4
    return (4,)


def gather(table: Value, dtype: DTypeLike, indices: Value) -> Value:
    """Return table[index], lane by lane."""
    return join([ir.load(table, dtype, 1, index.to(np.int64)) for index in split(indices, 1)])


def look_up(table: Value, dtype: DTypeLike, indices: Value) -> Value:
    """Return table[index]. The table has an entry for every value of the unsigned indices' type."""
    are_bytes = indices.dtype == dtype == np.uint8
    if are_bytes and indices.lanes >= 16 and ir.current_isa().has("neon"):
        return join([_look_up_on_arm(table, part) for part in split(indices, 16)])
    bits = _register_bits(indices) if are_bytes else 0
    if not bits:
        return gather(table, dtype, indices)
    if bits == 512 and ir.current_isa().has("avx512vbmi"):
        quarters = [ir.load(table, np.uint8, 64, start) for start in range(0, 256, 64)]
        low, high = (
            _by_register("x86.avx512.vpermi2var.qi.512", bits, np.uint8, first, indices, second)
            for first, second in (quarters[:2], quarters[2:])
        )
        return where(indices < 128, low, high)
    name = "x86.avx512.pshuf.b.512" if bits == 512 else "x86.avx2.pshuf.b"
    found = ir.constant(0, np.uint8, indices.lanes)
    for row in range(8):
        # The shuffle reads 16 entries, and gives 0 where the index has its top bit set.
        near = apply("uadd.sat", (indices & 0x7F) ^ (16 * row), 0x70)
        for half in (0, 128):
            entries = ir.load(table, np.uint8, 16, half + 16 * row)
            entries = join([entries] * (indices.lanes // 16))
            picks = near | ((indices ^ half) & 0x80)
            found |= _by_register(name, bits, np.uint8, entries, picks)
    return found


def _look_up_on_arm(table: Value, indices: Value) -> Value:
    """Look up in four parts, as an instruction reads 64 entries and skips indices beyond them."""
    found = indices
    for start in range(0, 256, 64):
        entries = split(ir.load(table, np.uint8, 64, start), 16)
        found = ir.intrinsic(
            "aarch64.neon.tbx4.v16i8", np.uint8, 16, found, *entries, indices - start
        )
    return found
