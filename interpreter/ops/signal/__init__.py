"""TFLM's signal library, from which audio front ends are built."""

from microtwin.interpreter.extensions.custom import register_custom_op
from microtwin.interpreter.ops.signal import filter_bank, spectrum, streams

for _kernel in (
    *(streams.Delay, streams.Framer, streams.OverlapAdd, streams.Stacker),
    *(spectrum.Window, spectrum.FftAutoScale, spectrum.Rfft, spectrum.Irfft, spectrum.Energy),
    *(filter_bank.FilterBank, filter_bank.FilterBankSquareRoot, filter_bank.FilterBankLog),
    *(filter_bank.FilterBankSpectralSubtraction, filter_bank.PCAN),
):
    register_custom_op(f"Signal{_kernel.__name__}", _kernel)
