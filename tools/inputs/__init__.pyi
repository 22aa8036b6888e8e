import microtwin.schema

from .generation import random_inputs as random_inputs
from .labels import read_labels as read_labels
from .options import InputOptions as InputOptions
from .reading import read_inputs as read_inputs

dequantize = microtwin.schema.dequantize
quantize = microtwin.schema.quantize
