"""Bytes to a validated Model."""

from dataclasses import dataclass, replace
from itertools import starmap
from types import MappingProxyType
from typing import Literal

import numpy as np

from microtwin.schema.collector import collector_paused
from microtwin.schema.errors import Location, ModelError
from microtwin.schema.flatbuffer import Flatbuffer, StoredTable
from microtwin.schema.limits import DEFAULT_LIMITS, Limits
from microtwin.schema.model import Model, Operator, Signature, Subgraph
from microtwin.schema.opcodes import Op
from microtwin.schema.options import read_options
from microtwin.schema.slots import (
    BufferSlot,
    MetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    QuantizationParametersSlot,
    SignatureDefSlot,
    SubGraphSlot,
    TensorMapSlot,
    TensorSlot,
)
from microtwin.schema.tensor import TYPE_NAMES, Quantization, Tensor
from microtwin.schema.validation import MAX_RANK, shape_fault, validate

FORMATS: dict[bytes, Literal["tflite", "circle"]] = {b"TFL3": "tflite", b"CIR0": "circle"}

# In the one-byte opcode field, this says that the real code is in the four-byte field.
WIDE_OPCODE = 127


def read_model(data: bytes, source: str | None = None, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Read a TFLite or Circle flatbuffer, told apart by its identifier."""
    limits.enforce("file_bytes", len(data), "the file's size in bytes", Location(source))
    if data[4:8] not in FORMATS:
        from microtwin.schema.foreign import foreign_file

        raise foreign_file(data, Location(source))
    with collector_paused():
        model = _Reader(data, source, limits).model()
        validate(model, limits)
    return model


@dataclass(frozen=True, slots=True)
class OperatorCode:
    opcode: int
    custom_code: str
    version: int


def read_operator_code(table: StoredTable) -> OperatorCode:
    # Old Circle files hold a negative code in the byte alone, so TFLite's rule of taking the
    # larger field would make them ADD. Some TFLite writers fill only the wide field.
    narrow = table.scalar(OperatorCodeSlot.DEPRECATED_BUILTIN_CODE, "b")
    wide = table.scalar(OperatorCodeSlot.BUILTIN_CODE, "i")
    opcode = narrow if narrow < 0 else wide if narrow == WIDE_OPCODE else max(narrow, wide)
    version = table.scalar(OperatorCodeSlot.VERSION, "i", 1)
    return OperatorCode(opcode, table.string(OperatorCodeSlot.CUSTOM_CODE), version)


class _Reader:
    def __init__(self, data: bytes, source: str | None, limits: Limits) -> None:
        self.file = Flatbuffer(data, source)
        self.source, self.where = source, Location(source)
        self.format = FORMATS[data[4:8]]
        root = self.root = self.file.root()
        self.enforce_counts(limits)
        self.codes = list(map(read_operator_code, root.tables(ModelSlot.OPERATOR_CODES)))
        buffers = root.tables(ModelSlot.BUFFERS)
        self.buffers = tuple(self.payload(t, BufferSlot.DATA, BufferSlot.OFFSET) for t in buffers)
        self.outside = [n for n, t in enumerate(buffers) if _is_outside(t, BufferSlot.OFFSET)]
        self.signatures = tuple(map(_signature, root.tables(ModelSlot.SIGNATURE_DEFS)))
        self.signature_names: dict[tuple[int, int], str] = {}
        for signature in self.signatures:
            for name, index in (*signature.inputs.items(), *signature.outputs.items()):
                self.signature_names.setdefault((signature.subgraph, index), name)
        self.metadata = {name: self.buffer(n, self.where) for name, n in read_metadata(root)}

    def enforce_counts(self, limits: Limits) -> None:
        def enforce(limit: str, what: str, tables: list[StoredTable], slot: int) -> None:
            count = sum(table.extent(slot, 4)[1] for table in tables)
            limits.enforce(limit, count, f"the number of {what}", self.where)

        enforce("operators", "subgraphs", [self.root], ModelSlot.SUBGRAPHS)
        subgraphs = self.root.tables(ModelSlot.SUBGRAPHS)
        enforce("tensors", "tensors", subgraphs, SubGraphSlot.TENSORS)
        enforce("operators", "operators", subgraphs, SubGraphSlot.OPERATORS)
        enforce("tensors", "operator codes", [self.root], ModelSlot.OPERATOR_CODES)
        enforce("tensors", "buffers", [self.root], ModelSlot.BUFFERS)
        enforce("tensors", "metadata entries", [self.root], ModelSlot.METADATA)

    def model(self) -> Model:
        subgraphs = enumerate(self.root.tables(ModelSlot.SUBGRAPHS))
        return Model(
            format=self.format,
            subgraphs=tuple(starmap(self.subgraph, subgraphs)),
            metadata=MappingProxyType(self.metadata),
            signatures=self.signatures,
            description=self.root.string(ModelSlot.DESCRIPTION),
            data=self.file.data,
            source=self.source,
            buffers=self.buffers,
            outside=frozenset(self.outside),
            stored_at=self.root.position,
        )

    def payload(self, table: StoredTable, vector_slot: int, offset_slot: int) -> memoryview:
        """Return the bytes in a vector or, given by an offset and a size, after the flatbuffer."""
        if _is_outside(table, offset_slot):
            offset, size = (table.scalar(slot, "Q") for slot in (offset_slot, offset_slot + 1))
            return self.file.view(offset, size)
        return table.view(vector_slot)

    def buffer(self, index: int, where: Location) -> memoryview:
        if index < len(self.buffers):
            return self.buffers[index]
        if index == 0:  # The empty buffer by convention, which a file may leave out.
            return memoryview(b"")
        raise ModelError(f"refers to buffer {index}, but there are {len(self.buffers)}", where)

    def subgraph(self, index: int, table: StoredTable) -> Subgraph:
        stored = table.tables(SubGraphSlot.OPERATORS)
        operators = tuple(self.operator(index, i, op) for i, op in enumerate(stored))
        inputs = table.integers(SubGraphSlot.INPUTS)
        # Some writers store placeholder bytes for tensors that get their values at run time.
        written = {*inputs, *(output for op in operators for output in op.outputs)}
        stored = table.tables(SubGraphSlot.TENSORS)
        return Subgraph(
            index=index,
            name=table.string(SubGraphSlot.NAME),
            tensors=tuple(self.tensor(index, i, t, i in written) for i, t in enumerate(stored)),
            operators=operators,
            inputs=inputs,
            outputs=table.integers(SubGraphSlot.OUTPUTS),
            stored_at=table.position,
        )

    def tensor(self, subgraph: int, index: int, table: StoredTable, is_written: bool) -> Tensor:
        name, shape = table.string(TensorSlot.NAME), table.integers(TensorSlot.SHAPE)
        code = table.scalar(TensorSlot.TYPE, "b")
        where = Location(self.source, subgraph, tensor=index, tensor_name=name)
        if code not in TYPE_NAMES:
            raise ModelError(f"has the unknown type code {code}", where)
        if len(shape) > MAX_RANK:  # Counting the elements of such a shape could take minutes.
            raise ModelError(str(shape_fault(shape)), where)
        buffer = table.scalar(TensorSlot.BUFFER, "I")
        data = self.buffer(buffer, where)
        scales = table.table(TensorSlot.QUANTIZATION)
        is_variable = table.scalar(TensorSlot.IS_VARIABLE, "?", False)
        tensor = Tensor(
            index=index,
            name=name,
            shape=shape,
            type=TYPE_NAMES[code],
            quantization=read_quantization(scales, len(shape), where) if scales else None,
            data=data if len(data) and not (is_written or is_variable) else None,
            buffer=buffer,
            is_variable=is_variable,
            shape_signature=table.integers(TensorSlot.SHAPE_SIGNATURE) or None,
            encoding=self.encoding(table, scales),
            signature_name=self.signature_names.get((subgraph, index)),
            stored_at=table.position,
        )
        if "COMPRESSION_METADATA" in self.metadata and 0 < len(data) < tensor.stored_bytes:
            return replace(tensor, encoding="compressed through model metadata")
        return tensor

    def encoding(self, tensor: StoredTable, quantization: StoredTable | None) -> str | None:
        if tensor.field(TensorSlot.SPARSITY) is not None:
            return "sparse"
        if self.format == "circle" and tensor.scalar(TensorSlot.COMPRESSION_TYPE, "b"):
            return "Huffman-coded"
        if self.format == "tflite" and tensor.scalar(TensorSlot.EXTERNAL_BUFFER, "I"):
            return "stored in an external file"
        if quantization and quantization.scalar(QuantizationParametersSlot.DETAILS_TYPE, "B") > 1:
            return "quantised in blocks or along several axes"
        return None

    def operator(self, subgraph: int, index: int, table: StoredTable) -> Operator:
        code_index = table.scalar(OperatorSlot.OPCODE_INDEX, "I")
        if code_index >= len(self.codes):
            message = f"refers to operator code {code_index}, but there are {len(self.codes)}"
            raise ModelError(message, Location(self.source, subgraph, index))
        code = self.codes[code_index]
        offset_slot = OperatorSlot.LARGE_CUSTOM_OPTIONS_OFFSET
        custom_options = self.payload(table, OperatorSlot.CUSTOM_OPTIONS, offset_slot)
        self.file.spend(len(custom_options))
        tag = table.scalar(OperatorSlot.BUILTIN_OPTIONS_TYPE, "B")
        slot = OperatorSlot.BUILTIN_OPTIONS
        if code.opcode == Op.STABLEHLO_COMPOSITE:
            tag, slot = 0, OperatorSlot.BUILTIN_OPTIONS2
        return Operator(
            index=index,
            opcode=code.opcode,
            inputs=table.integers(OperatorSlot.INPUTS),
            outputs=table.integers(OperatorSlot.OUTPUTS),
            options=read_options(code.opcode, tag, table.table(slot)),
            intermediates=table.integers(OperatorSlot.INTERMEDIATES),
            custom_code=code.custom_code,
            custom_options=bytes(custom_options),
            version=code.version,
            outside=_is_outside(table, offset_slot),
            stored_at=table.position,
        )


def _is_outside(table: StoredTable, offset_slot: int) -> bool:
    return bool(table.scalar(offset_slot, "Q") > 1)  # 1 is the converter's placeholder.


def read_metadata(root: StoredTable) -> list[tuple[str, int]]:
    """Return the name and the buffer of each entry."""
    tables = root.tables(ModelSlot.METADATA)
    return [(t.string(MetadataSlot.NAME), t.scalar(MetadataSlot.BUFFER, "I")) for t in tables]


def read_quantization(table: StoredTable, rank: int, where: Location) -> Quantization | None:
    scales = table.array(QuantizationParametersSlot.SCALE, "f")
    stored = table.array(QuantizationParametersSlot.ZERO_POINT, "q")
    if not len(scales):
        return None
    if len(stored) not in (0, 1, len(scales)):
        raise ModelError(f"has {len(scales)} scales but {len(stored)} zero points", where)
    zero_points = stored
    if len(stored) != len(scales):
        zero_points = np.broadcast_to(stored if len(stored) else np.int64(0), scales.shape)
    # Old converters gave a depthwise bias the axis of its filter.
    axis = table.scalar(QuantizationParametersSlot.QUANTIZED_DIMENSION, "i") if rank > 1 else 0
    return Quantization(scales, zero_points, axis, has_zero_points=bool(len(stored)))


def _signature(table: StoredTable) -> Signature:
    def entry(pair: StoredTable) -> tuple[str, int]:
        return pair.string(TensorMapSlot.NAME), pair.scalar(TensorMapSlot.TENSOR_INDEX, "I")

    slots = SignatureDefSlot.INPUTS, SignatureDefSlot.OUTPUTS
    inputs, outputs = (MappingProxyType(dict(map(entry, table.tables(slot)))) for slot in slots)
    subgraph = table.scalar(SignatureDefSlot.SUBGRAPH_INDEX, "I")
    return Signature(table.string(SignatureDefSlot.SIGNATURE_KEY), subgraph, inputs, outputs)
