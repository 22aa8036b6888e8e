"""A C function as a kernel, with the structure layout of ONE's `nnfw_custom_kernel_params`."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from microtwin.interpreter.core import Node, Operands
from microtwin.interpreter.core.custom import Kernel
from microtwin.schema import Array, Location, Tensor, UsageError

_MAX_RANK = 6
_TYPE_CODES = {"float32": 0, "int32": 1, "bool": 3, "uint8": 4, "int64": 5, "int8": 6, "int16": 7}
_QUANTIZED_UINT8 = 2


class _Operand(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int32),
        ("dims", ctypes.c_int32 * _MAX_RANK),
        ("allocation", ctypes.c_void_p),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        ("ninputs", ctypes.c_size_t),
        ("inputs", ctypes.POINTER(_Operand)),
        ("noutputs", ctypes.c_size_t),
        ("outputs", ctypes.POINTER(_Operand)),
    )


def _describe(node: Node, tensors: Sequence[Tensor | None]) -> "ctypes.Array[_Operand]":
    """Return the operands for C. An absent input stays all zeros, its pointer too."""
    operands = (_Operand * len(tensors))()
    for operand, tensor in zip(operands, tensors, strict=True):
        if tensor is None:
            continue
        types = ", ".join(_TYPE_CODES)
        node.require(tensor.type in _TYPE_CODES, f"is {tensor.type}, not one of {types}", tensor)
        rank = len(tensor.shape)
        node.require(rank <= _MAX_RANK, f"has rank {rank}; a C kernel takes {_MAX_RANK}", tensor)
        quantized_uint8 = tensor.type == "uint8" and tensor.quantization
        operand.dtype = _QUANTIZED_UINT8 if quantized_uint8 else _TYPE_CODES[tensor.type]
        operand.rank = rank
        operand.dims[:rank] = tensor.shape
    return operands


def _point_at(operands: "ctypes.Array[_Operand]", arrays: Sequence[Array]) -> None:
    for operand, array in zip(operands, arrays, strict=True):
        operand.allocation = array.ctypes.data if array.size else None


def load_c_kernel(library: str | os.PathLike[str], symbol: str = "eval") -> type[Kernel]:
    """Load a C function `void eval(nnfw_custom_kernel_params *, char *userdata, size_t size)`.

    It runs in this process, so a crash in it ends the process.
    """
    try:
        function = ctypes.CDLL(str(Path(library).resolve()))[symbol]
    except (OSError, AttributeError) as error:
        raise UsageError(
            f"cannot load the C function {symbol!r}: {error}",
            Location(str(library)),
            'Build it with `cc -shared -fPIC`; in C++, declare the function extern "C"',
        ) from None
    function.argtypes = (ctypes.POINTER(_Params), ctypes.c_char_p, ctypes.c_size_t)
    function.restype = None

    class CKernel(Kernel):
        def configure(self, node: Node) -> None:
            self.inputs = _describe(node, node.operands)
            self.outputs = _describe(node, node.outputs)
            self.params = _Params(len(self.inputs), self.inputs, len(self.outputs), self.outputs)
            # As in ONE, each node has its own copy, which the function may write to.
            self.options = node.userdata
            self.userdata = ctypes.create_string_buffer(self.options)

        def execute(self, io: Operands) -> None:
            # C cannot be told that an input is read-only, so it gets a copy.
            inputs = [array if array.flags.writeable else array.copy() for array in io.inputs]
            _point_at(self.inputs, inputs)
            _point_at(self.outputs, io.outputs)
            function(self.params, self.userdata, len(self.options))

    return CKernel
