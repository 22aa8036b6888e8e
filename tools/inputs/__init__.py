"""Users' files as the arrays that a model takes."""

import lazy_loader

from microtwin.schema import dequantize, quantize

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = ["InputOptions", "dequantize", "quantize", "random_inputs", "read_inputs", "read_labels"]
