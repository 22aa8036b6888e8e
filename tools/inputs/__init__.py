"""Users' files as the arrays that a model takes."""

from microtwin.tools.inputs.generation import random_inputs
from microtwin.tools.inputs.labels import read_labels
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import dequantize
from microtwin.tools.inputs.reading import read_inputs

__all__ = ["InputOptions", "dequantize", "random_inputs", "read_inputs", "read_labels"]
