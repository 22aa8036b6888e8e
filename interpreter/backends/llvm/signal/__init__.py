"""TFLM's signal library, compiled. Each module mirrors its namesake in ops/signal."""

from microtwin.interpreter.backends.llvm.signal import fft, filter_bank, spectrum, streams
