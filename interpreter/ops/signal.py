"""TFLM's signal library, from which audio front ends are built.

The filter bank's arithmetic is unsigned and wraps around, at the same widths as TFLM's.
"""

from functools import partial

import numpy as np

from microtwin.interpreter.core import Node, configures, each, primitives
from microtwin.interpreter.core.fixed_point import INT16_MAX
from microtwin.interpreter.core.primitives import Expr, Map, lookup, operand, signal, where
from microtwin.interpreter.ops.common import checks
from microtwin.interpreter.ops.common.formulas import elements, make_map
from microtwin.interpreter.ops.common.movement import layout
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.schema import Array, Shape

_KNOTS = np.arange(129) / 128
_LOG2_EXCESS = np.rint((np.log2(1 + _KNOTS) - _KNOTS) * 2**16).astype(np.int32)
_LN_2 = round(np.log(2) * 2**16)
_FULL_GAIN_TABLE = 125
"""A table of this many gains covers a noise of any size."""
_TYPE_CODES = {"float32": 0, "int32": 2, "int16": 7}


def _frames_shape(node: Node, lowest_rank: int = 1) -> Shape:
    """Return the first input's shape, whose last axis is time or frequency."""
    source = node.input(0)
    fault = f"but needs samples, and rank {lowest_rank} or more"
    checks.expect(node, source, source.size and len(source.shape) >= lowest_rank, fault)
    return source.shape


def _channel_count(node: Node) -> int:
    """Return the length of the first input, which must be a vector."""
    node.input(0, rank=1)
    return _frames_shape(node)[0]


def _check_type_option(node: Node, settings: Settings) -> None:
    code = _TYPE_CODES[node.output.type]
    if settings.real("T", default=0) != code:
        message = f"TFLM needs the option T = {code} for {node.output.type}"
        node.tflm_refuses("signal-type-option", message)


@configures("SignalDelay", types=["int16 -> int16"], pure=False)
def configure_delay(node: Node) -> signal.Delay:
    delay, shape = Settings(node, "delay_length").integer("delay_length"), _frames_shape(node)
    node.set_output_shape(shape)
    return signal.Delay(history=node.state((*shape[:-1], delay), np.int16))


@configures("SignalFramer", types=["int16 -> int16, bool"], pure=False)
def configure_framer(node: Node) -> signal.Framer:
    settings = Settings(node, "frame_size frame_step prefill")
    *outer, samples = _frames_shape(node)
    step = settings.integer("frame_step", low=1)
    prefill = settings.flag("prefill")
    size = settings.integer("frame_size", low=step if prefill else 1)
    message = f"has {samples} samples, which is not a multiple of the frame_step {step}"
    node.require(samples % step == 0, message, node.input(0))
    node.set_output_shape([*outer, samples // step, size])
    node.set_output_shape([], 1)
    waits = 0 if prefill else (size - 1) // step
    kept = size - step if prefill else waits * step
    history = node.state((*outer, kept), np.int16)
    steps_to_wait = node.state((), np.int64, waits)
    return signal.Framer(size, step, history, steps_to_wait)


@configures("SignalOverlapAdd", types=each("T -> T", "float32 int16"), pure=False)
def configure_overlap_add(node: Node) -> signal.OverlapAdd:
    settings = Settings(node, "T frame_step")
    _check_type_option(node, settings)
    *outer, frames, size = _frames_shape(node, lowest_rank=2)
    step = settings.integer("frame_step", 1, size)
    node.set_output_shape([*outer, frames * step])
    checks.limit_working_memory(node, 8 * node.input(0).size)
    pieces = -(-size // step)
    pending = node.state((pieces - 1, *outer, step), node.output.dtype)
    return signal.OverlapAdd(step, pieces, pending)


@configures("SignalStacker", types=["int16 -> int16, bool"], pure=False)
def configure_stacker(node: Node) -> signal.Stacker:
    settings = Settings(
        node, "num_channels stacker_left_context stacker_right_context stacker_step"
    )
    channels = _channel_count(node)
    settings.integer("num_channels", channels, channels)
    right = settings.integer("stacker_right_context")
    frames = settings.integer("stacker_left_context") + 1 + right
    step = settings.integer("stacker_step", 1, frames)
    node.set_output_shape([frames * channels])
    node.set_output_shape([], 1)
    stack, started = node.state((frames, channels), np.int16), node.state((), bool)
    return signal.Stacker(step, stack, started, frames_to_wait=node.state((), np.int64, right))


@configures("SignalWindow", types=["int16, int16 -> int16"])
def configure_window(node: Node) -> Map:
    shift = Settings(node, "shift").shift("shift")
    source, weights = node.input(0), node.input(1, rank=1)
    message = f"has {weights.size} weights, which do not tile {source.describe()}"
    node.require(weights.size and source.size % weights.size == 0, message, weights)
    node.set_output_shape(_frames_shape(node))
    products = operand(0, np.int16).to(np.int32) * operand(1, np.int16).to(np.int32) >> shift
    frames = source.size // weights.size, weights.size
    return Map(products.saturate(np.int16), (frames, weights.shape))


@configures("SignalFftAutoScale", types=["int16 -> int16, int32"])
def configure_fft_auto_scale(node: Node) -> signal.FftAutoScale:
    node.set_output_shape([_channel_count(node)])
    node.set_output_shape([], 1)
    return signal.FftAutoScale()


def _radices(length: int) -> tuple[int, ...]:
    """Return the stages for `length` real samples, or none if TFLM lacks a butterfly for one."""
    stages, rest = [], length // 2
    for radix in (4, 2, 3, 5):
        while rest % radix == 0:
            stages.append(radix)
            rest //= radix
    return tuple(stages[::-1]) if rest == 1 else ()


def _fft(node: Node, inverse: bool) -> signal.Fft:
    settings = Settings(node, "T fft_length")
    _check_type_option(node, settings)
    length = settings.integer("fft_length", low=2)
    node.require(length % 2 == 0, f"has the odd fft_length {length}")
    rows = node.input(0).size // _frames_shape(node)[-1]
    checks.limit_working_memory(node, 32 * rows * length)
    if not (stages := _radices(length)):
        message = f"TFLM crashes on an fft_length of {length}"
        fix = "Use 4 or more, with no prime factor over 5"
        node.tflm_misbehaves("fft-length", message, fix=fix)
    return signal.Fft(length, rows, inverse, stages)


@configures("SignalRfft", types=each("T -> T", "float32 int16 int32"))
def configure_rfft(node: Node) -> signal.Fft:
    fft = _fft(node, inverse=False)
    *outer, samples = _frames_shape(node)
    message = f"has frames of {samples} samples, more than the fft_length {fft.length}"
    node.require(samples <= fft.length, message, node.input(0))
    node.set_output_shape([*outer, fft.length + 2])
    return fft


@configures("SignalIrfft", types=each("T -> T", "float32 int16 int32"))
def configure_irfft(node: Node) -> signal.Fft:
    fft = _fft(node, inverse=True)
    *outer, values = _frames_shape(node)
    message = f"has {values} values a frame, but an fft_length of {fft.length} needs two more"
    node.require(values == fft.length + 2, message, node.input(0))
    node.set_output_shape([*outer, fft.length])
    return fft


@configures("SignalEnergy", types=["int16 -> uint32"])
def configure_energy(node: Node) -> signal.Energy:
    settings, bins = Settings(node, "end_index start_index"), _channel_count(node) // 2
    # TFLM lets the output stop anywhere after the last bin that it writes.
    if len(node.output.shape) != 1 or node.output.size < 0:
        node.set_output_shape([bins])
    end = settings.integer("end_index", high=min(bins, node.output.size))
    start = settings.integer("start_index", high=end)
    return signal.Energy(start, end)


@configures("SignalFilterBank", types=["uint32, int16, int16, int16, int16, int16 -> uint64"])
def configure_filter_bank(node: Node) -> primitives.Primitive:
    """Its filters are triangular: a channel rises over one band of bins and falls over the next."""
    channels = Settings(node, "num_channels").integer("num_channels", low=1)
    for position in range(6):
        node.input(position, rank=1)
    return layout(node, range(1, 6), partial(_filter_bank, channels))


def _filter_bank(
    channels: int, node: Node, falling: Array, rising: Array, *band_tables: Array
) -> tuple[signal.FilterBank, Shape]:
    bands = channels + 1
    enough = all(len(table) >= bands for table in band_tables)
    node.require(enough, f"needs starts and widths for {bands} bands")
    first_bin, first_weight, width = (table[:bands].astype(np.intp) for table in band_tables)
    width = np.maximum(width, 0)
    for first, size in (
        (first_bin, node.input(0).size),
        (first_weight, min(map(len, (falling, rising)))),
    ):
        inside = (width == 0) | ((first >= 0) & (first + width <= size))
        node.require(inside.all(), "has a band that reaches outside its energies or weights")
    checks.limit_working_memory(node, 64 * int(width.sum()))
    # Two runs of terms for each channel: band c rising, then band c + 1 falling.
    band = (np.arange(2 * channels) + 1) // 2
    starts = np.append(0, np.cumsum(width[band]))
    run = np.repeat(np.arange(len(band)), width[band])
    step = np.arange(len(run)) - starts[run]
    at = first_weight[band[run]] + step
    weights = np.where(run % 2, falling[at], rising[at]).astype(np.uint64)
    return signal.FilterBank(first_bin[band[run]] + step, weights, starts[::2]), (channels,)


@configures("SignalFilterBankSquareRoot", types=["uint64, int32 -> uint32"])
def configure_filter_bank_square_root(node: Node) -> Map:
    """The root is rounded to the nearest integer, then shifted right to undo FftAutoScale."""
    checks.expect_scalar(node, node.input(1))
    node.set_output_shape([_channel_count(node)])
    values, shift = elements(node)
    # float64 is wrong only next to a perfect square, and then by one.
    root = values.to(np.float64).apply("sqrt").minimum(2**32 - 1).to(np.uint64)
    root -= (root * root > values).to(np.uint64)
    root += (values - root * root > root).to(np.uint64)
    # TFLM keeps the root of a 32-bit value within 16 bits.
    root = where(values < 2**32, root.minimum(2**16 - 1), root.minimum(2**32 - 1)).to(np.uint32)
    known = node.known(1)
    writer = node.graph.stored_model.subgraphs[node.subgraph].writer(node.input(1).index)
    is_auto_scaled = writer and writer.custom_code == "SignalFftAutoScale"
    safe = is_auto_scaled if known is None else 0 <= known.item() < 32
    failure = (
        None
        if safe
        else primitives.Failure((shift < 0) | (shift > 31), "the shift must be 0 to 31")
    )
    return Map(root >> shift.to(np.uint32), (node.output.shape, ()), failure)


@configures("SignalFilterBankSpectralSubtraction", types=["uint32 -> uint32, uint32"], pure=False)
def configure_filter_bank_spectral_subtraction(node: Node) -> signal.SpectralSubtraction:
    settings = Settings(
        node,
        "alternate_one_minus_smoothing alternate_smoothing clamping min_signal_remaining "
        "num_channels one_minus_smoothing smoothing smoothing_bits spectral_subtraction_bits",
    )
    channels = _channel_count(node)
    settings.integer("num_channels", channels, channels)
    for position in (0, 1):
        node.set_output_shape([channels], position)

    def alternating(name: str) -> Array:
        pair = [settings.integer(name), settings.integer(f"alternate_{name}")]
        return np.resize(np.array(pair, np.uint64), channels)

    new_share, old_share = map(alternating, ("smoothing", "one_minus_smoothing"))
    least_share = settings.integer("min_signal_remaining")
    share_bits = settings.shift("spectral_subtraction_bits")
    noise_bits = settings.shift("smoothing_bits")
    clamping = settings.flag("clamping")
    noise = node.state((channels,), np.uint32)
    shares = new_share, old_share, least_share
    return signal.SpectralSubtraction(*shares, share_bits, noise_bits, clamping, noise)


def _normalized(values: Expr, bits: int) -> tuple[Expr, Expr]:
    """Return the bit length of a positive uint32, and the `bits` bits that follow its highest."""
    length = values.apply("bit_length")
    return length.to(np.int32), (values << 32 - length << 1 >> 32 - bits).to(np.int32)


@configures("SignalPCAN", types=["uint32, uint32, int16 -> uint32"])
def configure_pcan(node: Node) -> primitives.Primitive:
    """Per-channel amplitude normalisation: a gain that falls with the noise, then a soft knee."""
    shift = Settings(node, "snr_shift").integer("snr_shift", high=63)
    channels, noise = _channel_count(node), node.input(1, rank=1)
    node.require(noise.size == channels, f"must have {channels} channels", noise)
    node.input(2, rank=1)
    node.set_output_shape([channels])
    return layout(node, [2], partial(_pcan, shift))


def _pcan(shift: int, node: Node, table: Array) -> tuple[Map, Shape]:
    """Return the map. The table has the gains of 0, 1 and 2, and a parabola for each bit length."""
    values, noise, _ = elements(node)
    length, fraction = _normalized(noise.maximum(1), 10)
    at = where(noise > 2, 4 * length - 6, noise.to(np.int32))
    position = where(noise > 2, fraction, 0)
    whole = np.append(table, np.zeros(_FULL_GAIN_TABLE, np.int16))[:_FULL_GAIN_TABLE]
    base, linear, square = (lookup(whole, at + i).to(np.int32) for i in range(3))
    slope = (square * position >> 5) + (linear << 5)
    gain = (base + ((slope * position + (1 << 14)) >> 15)).to(np.int16).to(np.uint32)
    ratio = (values.to(np.uint64) * gain.to(np.uint64) >> shift).to(np.uint32)
    # The ratio has 12 fraction bits and the output 6: x * x / 4 below 2, then x - 1.
    result = where(ratio < 2 << 12, ratio * ratio >> 20, (ratio >> 6) - (1 << 6))
    beyond = where(noise > 2, at + 2, at) >= min(len(table), _FULL_GAIN_TABLE)
    failure = primitives.Failure(beyond, "the noise lies beyond the table of gains")
    shape = node.output.shape
    return Map(result, (shape, shape), failure if len(table) < _FULL_GAIN_TABLE else None), shape


@configures("SignalFilterBankLog", types=["uint32 -> int16"])
def configure_filter_bank_log(node: Node) -> Map:
    """It gives output_scale * ln(x << input_correction_bits), worked out with 16 fraction bits."""
    settings = Settings(node, "input_correction_bits output_scale")
    shift = settings.shift("input_correction_bits")
    scale = settings.integer("output_scale")
    node.set_output_shape([_channel_count(node)])
    length, fraction = _normalized((operand(0, np.uint32) << shift).maximum(1), 16)
    below, above = (lookup(_LOG2_EXCESS, (fraction >> 9) + i) for i in (0, 1))
    # Shifting by 9 would interpolate. TFLM shifts by 16, which nearly drops the term.
    log2 = (length - 1 << 16) + fraction + below + ((above - below) * (fraction & 511) >> 16)
    natural = ((log2.to(np.int64) * _LN_2 + (1 << 15)) >> 16).to(np.uint32)
    scaled = (natural * scale + (1 << 15)) >> 16
    return make_map(node, scaled.minimum(INT16_MAX))
