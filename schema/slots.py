"""The slots of the flatbuffer fields that are read, named as in the TFLite and Circle schemas."""


class ModelSlot:
    VERSION, OPERATOR_CODES, SUBGRAPHS, DESCRIPTION, BUFFERS = range(5)
    METADATA, SIGNATURE_DEFS = 6, 7


class OperatorCodeSlot:
    DEPRECATED_BUILTIN_CODE, CUSTOM_CODE, VERSION, BUILTIN_CODE = range(4)


class SubGraphSlot:
    TENSORS, INPUTS, OUTPUTS, OPERATORS, NAME = range(5)


class TensorSlot:
    SHAPE, TYPE, BUFFER, NAME, QUANTIZATION, IS_VARIABLE, SPARSITY, SHAPE_SIGNATURE = range(8)
    COMPRESSION_TYPE = EXTERNAL_BUFFER = 10  # The first is Circle's, the second TFLite's.


class QuantizationParametersSlot:
    SCALE, ZERO_POINT, DETAILS_TYPE, QUANTIZED_DIMENSION = 2, 3, 4, 6


class OperatorSlot:
    OPCODE_INDEX, INPUTS, OUTPUTS, BUILTIN_OPTIONS_TYPE, BUILTIN_OPTIONS, CUSTOM_OPTIONS = range(6)
    INTERMEDIATES, LARGE_CUSTOM_OPTIONS_OFFSET, BUILTIN_OPTIONS2 = 8, 9, 12


class BufferSlot:
    DATA, OFFSET = range(2)


class MetadataSlot:
    NAME, BUFFER = range(2)


class SignatureDefSlot:
    INPUTS, OUTPUTS, SIGNATURE_KEY, SUBGRAPH_INDEX = 0, 1, 2, 4


class TensorMapSlot:
    NAME, TENSOR_INDEX = range(2)


class SparsityParametersSlot:
    TRAVERSAL_ORDER, BLOCK_MAP, DIM_METADATA = range(3)


class DimensionMetadataSlot:
    FORMAT, DENSE_SIZE, ARRAY_SEGMENTS_TYPE, ARRAY_INDICES_TYPE = 0, 1, 2, 4
