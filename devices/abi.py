"""The sizes of TFLM's structures under each compiler's conventions."""

from dataclasses import dataclass, field, replace

from microtwin.devices.rules import Changes
from microtwin.schema import Op


@dataclass(frozen=True, slots=True)
class Sizes:
    """The bytes of each of TFLM's structures, whose C++ names are in the comments."""

    allocator: int  # SingleArenaBufferAllocator, GreedyMemoryPlanner and MicroAllocator
    resource_variables: int  # MicroResourceVariables
    resource_variable: int  # MicroResourceVariable
    model: int  # MicroBuiltinDataAllocator
    subgraph: int  # SubgraphAllocations
    tensor: int  # TfLiteEvalTensor
    node: int  # NodeAndRegistration
    view: int  # TfLiteTensor
    quantization: int  # TfLiteAffineQuantization
    scratch_request: int  # ScratchBufferRequest
    lifetime: int  # AllocationInfo
    planned_buffer: int  # GreedyMemoryPlanner::per_buffer_size()


@dataclass(frozen=True, slots=True)
class Abi:
    name: str
    sizes: Sizes
    rules: Changes = field(default_factory=dict)
    """Where the operators' options differ from those of the reference rules."""


ARM_EABI = Abi(
    "arm-none-eabi-gcc 12.2: 32-bit, one-byte enums, TF_LITE_STATIC_MEMORY",
    Sizes(
        allocator=116,
        resource_variables=12,
        resource_variable=20,
        model=8,
        subgraph=8,
        tensor=12,
        node=32,
        view=32,
        quantization=12,
        scratch_request=12,
        lifetime=24,
        planned_buffer=40,
    ),
)

ARM_EABI_FULL_TENSORS = Abi(
    "arm-none-eabi-gcc 12.2: 32-bit, one-byte enums, without TF_LITE_STATIC_MEMORY",
    replace(ARM_EABI.sizes, view=64, node=44),
)

ESP_IDF = Abi(
    "ESP-IDF: 32-bit, four-byte enums, TF_LITE_STATIC_MEMORY",
    replace(ARM_EABI.sizes, view=40),
    {
        (Op.MUL, Op.DIV, Op.ARG_MAX, Op.ARG_MIN, Op.L2_NORMALIZATION, Op.MIRROR_PAD, Op.SHAPE): {
            "options": 4
        },
        (Op.ADD, Op.SUB, Op.CAST): {"options": 8},
        (Op.ABS, Op.RSQRT): {"init": (28,)},
        Op.SVDF: {"options": 12},
        Op.FULLY_CONNECTED: {"options": 16},
        Op.TRANSPOSE_CONV: {"options": 20},
    },
)
