"""The sizes of TFLM's structures under each compiler's conventions."""

from dataclasses import dataclass, field, replace

from microtwin.devices.rules import Changes


@dataclass(frozen=True, slots=True)
class Sizes:
    """In bytes."""

    allocator: int
    """SingleArenaBufferAllocator, GreedyMemoryPlanner and MicroAllocator."""
    resource_variables: int
    """MicroResourceVariables."""
    resource_variable: int
    """MicroResourceVariable."""
    model: int
    """MicroBuiltinDataAllocator."""
    subgraph: int
    """SubgraphAllocations."""
    tensor: int
    """TfLiteEvalTensor."""
    node: int
    """NodeAndRegistration."""
    view: int
    """TfLiteTensor."""
    quantization: int
    """TfLiteAffineQuantization."""
    scratch_request: int
    """ScratchBufferRequest."""
    lifetime: int
    """AllocationInfo."""
    planned_buffer: int
    """GreedyMemoryPlanner::per_buffer_size()."""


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

ESP_IDF = Abi(
    "ESP-IDF: 32-bit, four-byte enums, TF_LITE_STATIC_MEMORY",
    replace(ARM_EABI.sizes, view=40),
    {
        "MUL, DIV, ARG_MAX, ARG_MIN, L2_NORMALIZATION, MIRROR_PAD, SHAPE": {"options": 4},
        "ADD, SUB, CAST": {"options": 8},
        "SVDF": {"options": 12},
        "FULLY_CONNECTED": {"options": 16},
        "TRANSPOSE_CONV": {"options": 20},
    },
)
