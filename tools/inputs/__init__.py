"""Users' files as the arrays that a model takes."""

from typing import TYPE_CHECKING

from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.schema import dequantize, quantize
    from microtwin.tools.inputs.generation import random_inputs
    from microtwin.tools.inputs.labels import read_labels
    from microtwin.tools.inputs.options import InputOptions
    from microtwin.tools.inputs.reading import read_inputs
else:
    __getattr__ = load_on_use(globals())

__all__ = ["InputOptions", "dequantize", "quantize", "random_inputs", "read_inputs", "read_labels"]
