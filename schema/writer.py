"""A Model to bytes.

What a Model does not describe, such as unknown options, sparsity or an appended archive, is taken
over from the file that it was read from, which each part's `stored_at` points into.
"""

import io
import struct
import zipfile
from collections.abc import Mapping
from itertools import chain, count
from typing import Any

import numpy as np

from microtwin.schema.archives import naming_damage, open_member
from microtwin.schema.bindings import members, table_fields
from microtwin.schema.errors import NOWHERE, ModelError
from microtwin.schema.flatbuffer import Flatbuffer, StoredTable
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.model import Model, Operator, Signature, Subgraph
from microtwin.schema.options import option_layout, read_options
from microtwin.schema.packing import ALIGNMENT, Packer
from microtwin.schema.reader import (
    FORMATS,
    WIDE_OPCODE,
    OperatorCode,
    read_metadata,
    read_operator_code,
    read_quantization,
)
from microtwin.schema.slots import BufferSlot, ModelSlot, OperatorSlot, SubGraphSlot, TensorSlot
from microtwin.schema.tensor import TYPE_NAMES, Quantization, Tensor

_SCHEMA_VERSION = 3
_IDENTIFIERS = {format: identifier for identifier, format in FORMATS.items()}
_UNPLACED = 1
"""The converter's placeholder for an offset that is known only once the flatbuffer is whole."""


def write_model(model: Model) -> bytes:
    """Return the file of a model that was read or edited, in the model's own format."""
    return _Writer(model).write()


class _Buffers:
    """The new file's buffers. Old ones keep their numbers, by which metadata may know them."""

    def __init__(self, model: Model) -> None:
        self.contents = list(model.buffers or [memoryview(b"")])
        self._old = {id(content): number for number, content in enumerate(model.buffers)}
        self._new: dict[bytes, int] = {}
        named = {0, *(t.buffer for subgraph in model.subgraphs for t in subgraph.tensors)}
        named.update(self._old.get(id(content), 0) for content in model.metadata.values())
        vacant = [n for n, content in enumerate(self.contents) if not content and n not in named]
        self._vacant = chain(vacant, count(len(self.contents)))

    def number(self, content: memoryview) -> int:
        if id(content) in self._old:
            return self._old[id(content)]
        key = bytes(content)
        if key not in self._new:
            number = self._new[key] = next(self._vacant)
            self.contents[number : number + 1] = [content]
        return self._new[key]


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.old = Flatbuffer(model.data or model.base, model.source)
        self.root = self.stored(model.stored_at)
        self.packer = Packer(model.format, len(self.old.data) + 1024)
        self.buffers = _Buffers(model)
        self.old_codes = self.old.root().tables(ModelSlot.OPERATOR_CODES) if self.old.data else []
        self.codes = self.operator_codes()
        self.code_numbers = {code: n for n, (code, _) in reversed(list(enumerate(self.codes)))}
        known = members(model.format, "TensorType")
        self.type_codes = {name: code for code, name in TYPE_NAMES.items()}
        self.type_codes |= {name.lower(): code for code, name in known.items()}

    def stored(self, position: int) -> StoredTable | None:
        return StoredTable(self.old, position) if position else None

    def write(self) -> bytes:
        model, packer = self.model, self.packer
        subgraphs = [self.subgraph(subgraph) for subgraph in model.subgraphs]
        metadata = self.metadata()
        buffers = [self.buffer(number) for number in range(len(self.buffers.contents))]
        signatures = [self.signature(signature) for signature in model.signatures]
        same_format = self.old.data[4:8] == _IDENTIFIERS[model.format]
        version = self.old.root().scalar(ModelSlot.VERSION, "I") if same_format else _SCHEMA_VERSION
        root = packer.table(
            "Model",
            self.root,
            version=version,
            operator_codes=packer.references([self.operator_code(*code) for code in self.codes]),
            subgraphs=packer.references(subgraphs),
            description=self.text(model.description),
            buffers=packer.references(buffers),
            metadata=packer.references(metadata) if metadata else None,
            signature_defs=packer.references(signatures) if signatures else None,
        )
        data = packer.finish(root, _IDENTIFIERS[model.format])
        self.append_outside(data)
        return _with_archive(data, self.old) if self.root else bytes(data)

    def text(self, text: str) -> int | None:
        return self.packer.string(text) if text else None

    def metadata(self) -> list[int]:
        """Write the metadata. A name may have several entries, of which a Model shows the last."""
        model, packer = self.model, self.packer
        numbers = {name: self.buffers.number(content) for name, content in model.metadata.items()}
        old = read_metadata(self.root) if self.root else []
        unchanged = dict(dict(old).items() & numbers.items())
        entries = [entry for entry in old if entry[0] in unchanged]
        entries += [entry for entry in numbers.items() if entry[0] not in unchanged]
        return [packer.table("Metadata", name=packer.string(n), buffer=b) for n, b in entries]

    def operator_codes(self) -> list[tuple[OperatorCode, StoredTable | None]]:
        """Return the codes in their old order.

        An edit drops unused ones, as resolvers are made from them.
        """
        used = dict.fromkeys(_code(op) for s in self.model.subgraphs for op in s.operators)
        old = [(read_operator_code(table), table) for table in self.old_codes]
        known = {code for code, _ in old}
        kept = [(code, table) for code, table in old if code in used or self.model.data]
        return [*kept, *((code, None) for code in used if code not in known)]

    def operator_code(self, code: OperatorCode, old: StoredTable | None) -> int:
        if old:
            return self.packer.copy("OperatorCode", old)
        return self.packer.table(
            "OperatorCode",
            deprecated_builtin_code=min(code.opcode, WIDE_OPCODE),
            builtin_code=code.opcode,
            custom_code=self.text(code.custom_code),
            version=code.version,
        )

    def subgraph(self, subgraph: Subgraph) -> int:
        packer = self.packer
        return packer.table(
            "SubGraph",
            self.stored(subgraph.stored_at),
            tensors=packer.references([self.tensor(tensor) for tensor in subgraph.tensors]),
            inputs=packer.vector(subgraph.inputs),
            outputs=packer.vector(subgraph.outputs),
            operators=packer.references([self.operator(op) for op in subgraph.operators]),
            name=self.text(subgraph.name),
        )

    def tensor(self, tensor: Tensor) -> int:
        packer, old = self.packer, self.stored(tensor.stored_at)
        # TFLM's RESHAPE fills in an open axis where it lies in the file.
        own_shape = np.array(tensor.shape, "<i4").tobytes() if -1 in tensor.shape else None
        signature = tensor.shape_signature
        return packer.table(
            "Tensor",
            old,
            shape=packer.raw(own_shape, 4) if own_shape else packer.vector(tensor.shape),
            type=self.type_codes[tensor.type],
            buffer=self.buffer_number(tensor),
            name=self.text(tensor.name),
            quantization=self.quantization(tensor, old and old.table(TensorSlot.QUANTIZATION)),
            is_variable=tensor.is_variable,
            shape_signature=packer.vector(signature) if signature else None,
        )

    def buffer_number(self, tensor: Tensor) -> int:
        if tensor.data is not None:
            return self.buffers.number(tensor.data)
        # An edit gives a tensor buffer 0, which is empty only by convention.
        misled = not tensor.buffer and self.buffers.contents[0] and not self.model.data
        return self.buffers.number(memoryview(b"")) if misled else tensor.buffer

    def quantization(self, tensor: Tensor, old: StoredTable | None) -> int | None:
        packer, found = self.packer, tensor.quantization
        if old and _same_quantization(found, read_quantization(old, len(tensor.shape), NOWHERE)):
            return packer.copy("QuantizationParameters", old)
        if found is None:
            return None
        return packer.table(
            "QuantizationParameters",
            scale=packer.vector(found.scales, "f"),
            zero_point=packer.vector(found.zero_points, "q") if found.has_zero_points else None,
            quantized_dimension=found.axis,
        )

    def operator(self, op: Operator) -> int:
        packer, old = self.packer, self.stored(op.stored_at)
        code = old.scalar(OperatorSlot.OPCODE_INDEX, "I") if old else len(self.codes)
        if old and read_operator_code(self.old_codes[code]).opcode != op.opcode:
            old, code = None, len(self.codes)
        # A file may list one code twice, so the old number is tried first.
        if code >= len(self.codes) or self.codes[code][0] != _code(op):
            code = self.code_numbers[_code(op)]
        inside = op.custom_options and not op.outside
        return packer.table(
            "Operator",
            old,
            opcode_index=code,
            inputs=packer.vector(op.inputs),
            outputs=packer.vector(op.outputs),
            intermediates=packer.vector(op.intermediates) if op.intermediates else None,
            custom_options=packer.raw(op.custom_options) if inside else None,
            large_custom_options_offset=_UNPLACED if op.outside else None,
            large_custom_options_size=len(op.custom_options) if op.outside else None,
            **self.options(op, old),
        )

    def options(self, op: Operator, old: StoredTable | None) -> dict[str, int]:
        """Return the operator's fields that must change: none if its options are as they were."""
        tag, layout = option_layout(op.opcode)
        old_tag = old.scalar(OperatorSlot.BUILTIN_OPTIONS_TYPE, "B") if old else 0
        table = old and old.table(OperatorSlot.BUILTIN_OPTIONS)
        if not tag or (old and op.options == read_options(op.opcode, old_tag, table)):
            return {}
        kind = members(self.model.format, "BuiltinOptions")[tag]
        names = {f.slot: f.name for f in table_fields(self.model.format, kind).values()}
        values: dict[str, Any] = {}
        for field in layout:
            value = op.options[field.name]
            if field.kind == "ints":
                value = self.packer.vector(value) if value else None
            values[names[field.slot]] = self.text(value) if field.kind == "text" else value
        options = self.packer.table(kind, table if old_tag == tag else None, **values)
        return {"builtin_options_type": tag, "builtin_options": options}

    def buffer(self, number: int) -> int:
        packer, content = self.packer, self.buffers.contents[number]
        if number in self.model.outside:
            return packer.table("Buffer", offset=_UNPLACED, size=len(content))
        return packer.table("Buffer", data=packer.raw(content, 1, ALIGNMENT) if content else None)

    def signature(self, signature: Signature) -> int:
        packer = self.packer

        def entries(tensors: Mapping[str, int]) -> int:
            return packer.references([
                packer.table("TensorMap", name=packer.string(name), tensor_index=index)
                for name, index in tensors.items()
            ])  # fmt: skip

        return packer.table(
            "SignatureDef",
            inputs=entries(signature.inputs),
            outputs=entries(signature.outputs),
            signature_key=packer.string(signature.key),
            subgraph_index=signature.subgraph,
        )

    def append_outside(self, data: bytearray) -> None:
        """Append the bytes that belong after the flatbuffer, and fill in their offsets."""
        root = Flatbuffer(bytes(data)).root()
        buffers, subgraphs = root.tables(ModelSlot.BUFFERS), root.tables(ModelSlot.SUBGRAPHS)
        parts: list[tuple[int | None, bytes | memoryview]] = [
            (buffers[n].field(BufferSlot.OFFSET), self.buffers.contents[n])
            for n in sorted(self.model.outside)
        ]
        for subgraph, table in zip(self.model.subgraphs, subgraphs, strict=True):
            operators = zip(subgraph.operators, table.tables(SubGraphSlot.OPERATORS), strict=True)
            slot = OperatorSlot.LARGE_CUSTOM_OPTIONS_OFFSET
            parts += [(new.field(slot), op.custom_options) for op, new in operators if op.outside]
        for field, content in parts:
            assert field is not None
            data += bytes(-len(data) % ALIGNMENT)
            struct.pack_into("<Q", data, field, len(data))
            data += content


def _code(op: Operator) -> OperatorCode:
    return OperatorCode(op.opcode, op.custom_code, op.version)


def _same_quantization(a: Quantization | None, b: Quantization | None) -> bool:
    if a is None or b is None:
        return a is b
    return (
        (a.axis, a.has_zero_points) == (b.axis, b.has_zero_points)
        and np.array_equal(a.scales, b.scales, equal_nan=True)
        and np.array_equal(a.zero_points, b.zero_points)
    )


def _with_archive(data: bytearray, old: Flatbuffer) -> bytes:
    """Append the old file's zip archive, in which TFLite's metadata tools keep labels."""
    try:
        with naming_damage(lambda cause: old.error(str(cause))):
            archive = zipfile.ZipFile(io.BytesIO(old.data))
    except ModelError:
        return bytes(data)  # There is none.
    file, room = io.BytesIO(data), DEFAULT_LIMITS.file_bytes
    damaged = naming_damage(lambda cause: old.error(f"its appended archive is damaged ({cause})"))
    with damaged, archive, zipfile.ZipFile(file, "a") as copy:
        for entry in archive.infolist():
            if (room := room - entry.file_size) < 0:
                raise ValueError("it expands to more than a model may take")
            copy.writestr(entry, open_member(archive, entry).read(entry.file_size))
    return file.getvalue()
