from .chains import find_chains as find_chains
from .input_shapes import InputShapes as InputShapes, with_input_shapes as with_input_shapes
from .rewrite import Change as Change, Rewrite as Rewrite
from .simplify.sweeps import simplify_model as simplify_model
from .stripping import strip as strip
from .tolerance import (
    FLOAT_TOLERANCE as FLOAT_TOLERANCE,
    channel_scales as channel_scales,
    value_scales as value_scales,
)
from .verification import added_findings as added_findings, compare as compare, verify as verify
