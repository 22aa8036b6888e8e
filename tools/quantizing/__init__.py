"""Making an int8 model of a float one, from samples."""

from microtwin.tools.quantizing.quantizing import quantize_model
from microtwin.tools.quantizing.report import OutputQuality, Quantized, QuantizeReport

__all__ = ["OutputQuality", "QuantizeReport", "Quantized", "quantize_model"]
