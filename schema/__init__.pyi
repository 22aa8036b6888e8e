from .archives import naming_damage as naming_damage, open_member as open_member
from .arguments import names_wrong_arguments as names_wrong_arguments
from .attributes import decode_attributes as decode_attributes
from .c_array import array_code as array_code, parse_integer as parse_integer
from .c_declaration import declaration_before as declaration_before
from .choice import split_choice as split_choice
from .collector import collector_paused as collector_paused
from .conversion import as_tflite as as_tflite
from .editor import (
    OPERATOR_METADATA as OPERATOR_METADATA,
    Editor as Editor,
    Origins as Origins,
    SubgraphEditor as SubgraphEditor,
)
from .errors import (
    NOWHERE as NOWHERE,
    ExecutionError as ExecutionError,
    InputError as InputError,
    Location as Location,
    MicrotwinError as MicrotwinError,
    ModelError as ModelError,
    UsageError as UsageError,
    sentence as sentence,
)
from .limits import DEFAULT_LIMITS as DEFAULT_LIMITS, Limits as Limits
from .loading import ModelSource as ModelSource, load_model as load_model
from .model import (
    ABSENT as ABSENT,
    Model as Model,
    Operator as Operator,
    Signature as Signature,
    Subgraph as Subgraph,
)
from .normalization import input_normalization as input_normalization
from .opcodes import Op as Op
from .options import (
    Activation as Activation,
    Options as Options,
    Padding as Padding,
    make_options as make_options,
)
from .quantization import (
    affine as affine,
    dequantize as dequantize,
    integer_range as integer_range,
    is_quantized as is_quantized,
    quantize as quantize,
    quantize_counting as quantize_counting,
    real_range as real_range,
    real_values as real_values,
    scales_and_zero_points as scales_and_zero_points,
    scales_fit as scales_fit,
    stored_range as stored_range,
)
from .reader import read_model as read_model
from .sparsity import dense_values as dense_values
from .tensor import (
    Array as Array,
    Quantization as Quantization,
    Shape as Shape,
    Tensor as Tensor,
    is_per_channel as is_per_channel,
    squeezed as squeezed,
)
from .text import decode_text as decode_text, read_text as read_text, text_encoding as text_encoding
from .validation import MAX_RANK as MAX_RANK, shape_fault as shape_fault
from .writer import write_model as write_model
