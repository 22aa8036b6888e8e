"""TFLM's signal library, compiled. Each module mirrors its namesake in kernels/signal."""

from microtwin.interpreter.native.signal import fft, filter_bank, spectrum, streams
