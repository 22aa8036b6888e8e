"""TFLite and Circle files as one validated, immutable model."""

from typing import TYPE_CHECKING

import microtwin.schema.pickling  # Registers how a Model is pickled.
from microtwin import load_on_use

if TYPE_CHECKING:
    from microtwin.schema.archives import naming_damage, open_member
    from microtwin.schema.arguments import names_wrong_arguments
    from microtwin.schema.attributes import decode_attributes
    from microtwin.schema.c_array import array_code, parse_integer
    from microtwin.schema.c_declaration import declaration_before
    from microtwin.schema.choice import split_choice
    from microtwin.schema.collector import collector_paused
    from microtwin.schema.conversion import as_tflite
    from microtwin.schema.editor import OPERATOR_METADATA, Editor, Origins, SubgraphEditor
    from microtwin.schema.errors import (
        NOWHERE,
        ExecutionError,
        InputError,
        Location,
        MicrotwinError,
        ModelError,
        UsageError,
        sentence,
    )
    from microtwin.schema.limits import DEFAULT_LIMITS, Limits
    from microtwin.schema.loading import ModelSource, load_model
    from microtwin.schema.model import ABSENT, Model, Operator, Signature, Subgraph
    from microtwin.schema.normalization import input_normalization
    from microtwin.schema.opcodes import Op
    from microtwin.schema.options import Activation, Options, Padding, make_options
    from microtwin.schema.quantization import (
        affine,
        dequantize,
        integer_range,
        is_quantized,
        quantize,
        quantize_counting,
        real_range,
        real_values,
        scales_and_zero_points,
        scales_fit,
        stored_range,
    )
    from microtwin.schema.reader import read_model
    from microtwin.schema.sparsity import dense_values
    from microtwin.schema.tensor import Array, Quantization, Shape, Tensor, is_per_channel, squeezed
    from microtwin.schema.text import decode_text, read_text, text_encoding
    from microtwin.schema.validation import MAX_RANK, shape_fault
    from microtwin.schema.writer import write_model
else:
    __getattr__ = load_on_use(globals())

__all__ = [
    "Activation",
    "ExecutionError",
    "InputError",
    "Limits",
    "Location",
    "MicrotwinError",
    "Model",
    "ModelError",
    "ModelSource",
    "Op",
    "Operator",
    "Options",
    "Padding",
    "Quantization",
    "Signature",
    "Subgraph",
    "Tensor",
    "UsageError",
    "load_model",
]
