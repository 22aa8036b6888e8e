"""Vector primitives. Only this module names instructions, each beside its generic meaning."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from microtwin.interpreter.native.codegen.ir import (
    DType,
    Like,
    Value,
    alike,
    constant,
    current_isa,
    intrinsic,
    join,
    load,
    shuffle,
    split,
    strips,
    where,
)


def spans(count: Value) -> Iterator[tuple[Value, int]]:
    """`strips` in the widths that suit 32-bit arithmetic."""
    lanes = current_isa().lanes
    return strips(count, *sorted({2 * lanes, lanes, 8, 4}, reverse=True))


def minimum(a: Like, b: Like) -> Value:
    """NaN in `a` stays, and NaN in `b` is passed over."""
    a, b = alike(a, b)
    return where(b < a, b, a)


def maximum(a: Like, b: Like) -> Value:
    a, b = alike(a, b)
    return where(b > a, b, a)


def clamp(values: Value, low: Like, high: Like) -> Value:
    return minimum(maximum(values, low), high)


def saturate(values: Value, dtype: DTypeLike) -> Value:
    bounds = np.iinfo(np.dtype(dtype).name)
    return clamp(values, bounds.min, bounds.max).to(dtype)


def apply(name: str, *operands: Like) -> Value:
    """A lane-wise intrinsic that every processor has, such as sqrt or sadd.sat."""
    values = alike(*operands)
    return intrinsic(name + ".{}", values[0].dtype, values[0].lanes, *values)


def multiply_add(a: Like, b: Like, c: Like) -> Value:
    """Of floats; fused where the processor can."""
    return apply("fmuladd", a, b, c)


def fold_lanes(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while values.lanes > 1:
        values = combine(*split(values, values.lanes // 2))
    return values


def _register_bits(vector: Value) -> int:
    """The width of the x86 instructions that suit this vector, or 0 for generic code."""
    isa, bits = current_isa(), 8 * vector.dtype.itemsize * vector.lanes
    widest = 32 * isa.lanes if isa.has("avx2") and (isa.lanes == 8 or isa.has("avx512bw")) else 0
    return min(widest, bits) if bits >= 256 else 0


def _by_register(name: str, bits: int, dtype: DTypeLike, *operands: Value) -> Value:
    parts = zip(*(split(x, bits // 8 // x.dtype.itemsize) for x in operands), strict=True)
    lanes = bits // 8 // np.dtype(dtype).itemsize
    return join([intrinsic("x86." + name, dtype, lanes, *part) for part in parts])


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], from int16 to int32."""
    bits = _register_bits(total)
    if bits and current_isa().byte_products:
        words = a.view(np.int32), b.view(np.int32)
        return _by_register(f"avx512.vpdpwssd.{bits}", bits, np.int32, total, *words)
    if bits:
        name = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
        return total + _by_register(name, bits, np.int32, a, b)
    products = a.to(np.int32) * b.to(np.int32)
    return total + (products[0::2] + products[1::2])


def add_quad_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """total[i] plus the products of the bytes 4i to 4i + 3."""
    bits = _register_bits(total)
    if bits and current_isa().byte_products:
        words = unsigned.view(np.int32), signed.view(np.int32)
        return _by_register(f"avx512.vpdpbusd.{bits}", bits, np.int32, total, *words)
    products = unsigned.to(np.int32) * signed.to(np.int32)
    pairs = products[0::2] + products[1::2]
    return total + (pairs[0::2] + pairs[1::2])


def shifted_product(a: Value, b: Value, offset: Value, bits: int) -> Value:
    """(a * b + offset) >> bits, from int32 through int64 to int32. `bits` is at most 32."""
    a, b = alike(a, b)
    register = _register_bits(a)
    if not register:
        return ((a.to(np.int64) * b.to(np.int64) + offset) >> bits).to(np.int32)
    # x86 multiplies only the even lanes into 64 bits, so the odd ones take a second turn.
    lanes = register // 32
    odd_lanes = [lane | 1 for lane in range(lanes)]
    parts = []
    for x, y in zip(split(a, lanes), split(b, lanes), strict=True):
        turns = (x, y), (shuffle(x, x, odd_lanes), shuffle(y, y, odd_lanes))
        even, odd = ((_even(p) * _even(q) + offset) << (32 - bits) for p, q in turns)
        picks = (lane + (lanes if lane % 2 else 1) for lane in range(lanes))
        parts.append(shuffle(even.view(np.int32), odd.view(np.int32), picks))
    return join(parts)


def _even(values: Value) -> Value:
    return (values.view(np.int64) << 32) >> 32


def table_widths(indices: DType, entries: DType) -> tuple[int, ...]:
    """The widths at which `look_up` is fastest."""
    if indices.itemsize == entries.itemsize == 1 and current_isa().has("avx2"):
        return 4 * current_isa().lanes, 4
    return (4,)


def look_up(table: Value, dtype: DTypeLike, indices: Value) -> Value:
    """table[index] for unsigned indices. The table has an entry for every value of their type."""
    bits = _register_bits(indices) if indices.dtype == dtype == np.uint8 else 0
    if not bits:
        return join([load(table, dtype, 1, index.to(np.int64)) for index in split(indices, 1)])
    if bits == 512 and current_isa().has("avx512vbmi"):
        quarters = [load(table, np.uint8, 64, start) for start in range(0, 256, 64)]
        low, high = (
            _by_register("avx512.vpermi2var.qi.512", bits, np.uint8, first, indices, second)
            for first, second in (quarters[:2], quarters[2:])
        )
        return where(indices < 128, low, high)
    name = "avx512.pshuf.b.512" if bits == 512 else "avx2.pshuf.b"
    found = constant(0, np.uint8, indices.lanes)
    for row in range(8):
        # The shuffle reads 16 entries, and gives 0 where the index has its top bit set.
        near = apply("uadd.sat", (indices & 0x7F) ^ (16 * row), 0x70)
        for half in (0, 128):
            entries = load(table, np.uint8, 16, half + 16 * row)
            entries = join([entries] * (indices.lanes // 16))
            picks = near | ((indices ^ half) & 0x80)
            found |= _by_register(name, bits, np.uint8, entries, picks)
    return found
