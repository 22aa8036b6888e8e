"""TFLM's signal library."""

import numpy as np
import pytest
import soundfile

from microtwin.interpreter import Interpreter
from microtwin.tools.inspection import inspect_model
from support.builder import Builder
from support.cases import Family
from support.compare import assert_all_equal
from support.shared import SHARED, model_path, needs_shared

family = Family(__file__)

TYPE_CODES = {"float32": 0, "int32": 2, "int16": 7}
FFT_LENGTHS = 4, 8, 12, 16, 20, 30, 64, 96, 200, 512


def any_magnitude(shape, bits):
    return lambda rng: (
        rng.integers(0, 2**bits, shape, np.uint64) >> rng.integers(0, bits, shape, np.uint64)
    )


@family.generator("int16", runs=5)
def delay(b, type):
    shape = b.shape(b.integer(1, 3))
    b.custom(
        "SignalDelay",
        [b.input(shape, type)],
        [b.output(shape, type)],
        delay_length=b.integer(0, 14),
    )


@family.generator("int16", runs=5)
def framer(b, type):
    step, frames, outer = b.integer(1, 4), b.integer(1, 3), b.shape(b.integer(0, 1), 3)
    size = step + b.integer(0, 6)
    outputs = [b.output((*outer, frames, size), type), b.output((), "bool")]
    options = {"frame_size": size, "frame_step": step, "prefill": True}
    b.custom("SignalFramer", [b.input((*outer, frames * step), type)], outputs, **options)


@family.generator("float32", "int16", runs=4)
def overlap_add(b, type):
    size, frames, outer = b.integer(1, 12), b.integer(1, 5), b.shape(b.integer(0, 1), 3)
    step = b.integer(1, size)
    data, output = b.input((*outer, frames, size), type), b.output((*outer, frames * step), type)
    b.custom("SignalOverlapAdd", [data], [output], T=TYPE_CODES[type], frame_step=step)


@family.generator("int16", runs=6)
def stacker(b, type):
    channels, left = b.integer(1, 6), b.integer(0, 3)
    b.custom(
        "SignalStacker",
        [b.input((channels,), type)],
        [b.output((channels * (left + 1),), type), b.output((), "bool")],
        num_channels=channels,
        stacker_left_context=left,
        stacker_right_context=0,
        stacker_step=1,
    )


@family.generator("int16")
def window(b, type):
    shape = b.shape(b.integer(1, 3), 20)
    inputs = [b.input(shape, type), b.random_constant(shape[-1:], type)]
    b.custom("SignalWindow", inputs, [b.output(shape, type)], shift=b.integer(8, 16))


@family.generator("int16", seeds=12, runs=4)
def fft_auto_scale(b, type):
    count, bits = b.integer(1, 40), b.choice(0, 0, 3, 9, 15)
    data = b.input(
        (count,),
        type,
        values=lambda r: r.choice([-32768, *r.integers(-32768, 32768, 9)], count) >> bits,
    )
    b.custom("SignalFftAutoScale", [data], [b.output((count,), type), b.output((), "int32")])


@family.generator(*((name, type) for name in ("Rfft", "Irfft") for type in TYPE_CODES), seeds=8)
def fft(b, kind):
    (name, type), length, outer = kind, b.choice(*FFT_LENGTHS), b.shape(b.integer(0, 2), 2)
    before, after = (
        (b.integer(length // 2, length), length + 2) if name == "Rfft" else (length + 2, length)
    )
    shape = (*outer, before)
    values = (lambda rng: rng.integers(-(2**30), 2**30, shape)) if type == "int32" else None
    data, output = b.input(shape, type, values=values), b.output((*outer, after), type)
    b.custom(f"Signal{name}", [data], [output], T=TYPE_CODES[type], fft_length=length)


@family.generator("int16")
def energy(b, type):
    bins = b.integer(1, 30)
    data, output = b.input((2 * bins,), type), b.output((bins,), "uint32")
    b.custom("SignalEnergy", [data], [output], end_index=bins, start_index=0)


@family.generator("uint32")
def filter_bank(b, type):
    channels = b.integer(1, 8)
    widths = b.rng.integers(0, 6, channels + 1)
    starts, count = np.cumsum(widths) - widths, widths.sum() + 3
    tables = (*b.rng.integers(0, 4097, (2, count)), starts + 2, starts, widths)
    inputs = [b.input((count,), type, values=any_magnitude(count, 32))]
    inputs += [b.constant(table, "int16") for table in tables]
    b.custom("SignalFilterBank", inputs, [b.output((channels,), "uint64")], num_channels=channels)


@family.generator("uint64", "stored shift")
def square_root(b, kind):
    def draw(rng):
        roots = any_magnitude(20, 32)(rng)
        return np.concatenate([any_magnitude(20, 64)(rng), roots * roots, roots * roots + roots])

    data, bits = b.input((60,), "uint64", values=draw), b.integer(0, 4)
    shift = b.input((), "int32", values=bits) if kind == "uint64" else b.constant(bits, "int32")
    b.custom("SignalFilterBankSquareRoot", [data, shift], [b.output((60,), "uint32")])


@family.generator("uint32", runs=5)
def spectral_subtraction(b, type):
    channels, even, odd = b.integer(1, 20), b.integer(0, 2**14), b.integer(0, 2**14)
    b.custom(
        "SignalFilterBankSpectralSubtraction",
        [b.input((channels,), type, values=any_magnitude(channels, 24))],
        [b.output((channels,), type) for _ in range(2)],
        alternate_one_minus_smoothing=2**14 - odd,
        alternate_smoothing=odd,
        clamping=b.choice(False, True),
        min_signal_remaining=b.integer(0, 2**12),
        num_channels=channels,
        one_minus_smoothing=2**14 - even,
        smoothing=even,
        smoothing_bits=b.integer(0, 10),
        spectral_subtraction_bits=14,
    )


@family.generator("uint32")
def pcan(b, type):
    inputs = [b.input((80,), type, values=any_magnitude(80, bits)) for bits in (20, 32)]
    inputs.append(b.random_constant((125,), "int16"))
    b.custom("SignalPCAN", inputs, [b.output((80,), type)], snr_shift=b.integer(4, 16))


@family.generator("uint32")
def logarithm(b, type):
    data, output = b.input((200,), type, values=any_magnitude(200, 32)), b.output((200,), "int16")
    options = {"input_correction_bits": b.integer(0, 3), "output_scale": b.choice(64, 1600, 4000)}
    b.custom("SignalFilterBankLog", [data], [output], **options)


@family.generator("int32")
def scaled_features(b, type):
    data = b.input((41,), type, values=lambda rng: rng.integers(-(2**31), 2**31, 41) >> range(41))
    divisor = b.constant(b.choice(1, 666, -7, 2**31 - 1), type)
    b.op("DIV", [data, divisor], [b.output((41,), type)], fused_activation_function=b.choice(0, 1))


test_generated = family.test()


@pytest.mark.parametrize("seed", range(6))
def test_both_targets_agree_on_frames_that_are_not_ready(seed):
    """TFLM leaves these unwritten, so the wheel cannot judge them."""
    b = Builder(seed)
    data, size, right = b.input((6,), "int16"), b.integer(1, 14), b.integer(1, 3)
    outputs = [b.output((2, size), "int16"), b.output((), "bool")]
    b.custom("SignalFramer", [data], outputs, frame_size=size, frame_step=3, prefill=False)
    b.custom(
        "SignalStacker",
        [data],
        [b.output((6 * (right + 2),), "int16"), b.output((), "bool")],
        num_channels=6,
        stacker_left_context=1,
        stacker_right_context=right,
        stacker_step=b.integer(1, 3),
    )
    assert {operator.target for operator in inspect_model(b.build()).operators} == {"native"}
    native, fallback = (Interpreter(b.build(), target=t) for t in ("native", "fallback"))
    for inputs in (b.sample() for _ in range(9)):
        assert_all_equal(native.run(*inputs), fallback.run(*inputs), seed)


@needs_shared
@pytest.mark.parametrize("name", ["audio_preprocessor_int8", "audio_preprocessor_float"])
def test_a_front_end_is_compiled_whole(name):
    assert {operator.target for operator in inspect_model(model_path(name)).operators} == {"native"}


def heard(clip):
    """One second at 16 kHz gives 49 frames of 30 ms, 20 ms apart."""
    samples, _ = soundfile.read(SHARED / "samples" / clip, dtype="int16")
    front_end = Interpreter(model_path("audio_preprocessor_int8"))
    features = [front_end.run(samples[None, at : at + 480])[0] for at in range(0, 49 * 320, 320)]
    (scores,) = Interpreter(model_path("micro_speech_quantized")).run(np.reshape(features, (1, -1)))
    return ["silence", "unknown", "yes", "no"][scores.argmax()]


@needs_shared
def test_the_front_end_and_micro_speech_hear_the_words():
    clips = "yes_1000ms.wav", "no_1000ms.wav", "silence_1000ms.wav"
    assert [heard(clip) for clip in clips] == ["yes", "no", "silence"]
