"""A stand-in for `tflite_micro.runtime`. Argument names keep its spelling."""

import os
import sys
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from microtwin.interpreter import drop_in
from microtwin.interpreter.core.findings import Cause, Verdict
from microtwin.interpreter.core.primitives import CallOnce
from microtwin.interpreter.drop_in import BadValue, RuntimeFailure, raising
from microtwin.interpreter.interpreter import Interpreter as _Interpreter
from microtwin.schema import Array, Location, ModelSource, Tensor, load_model

__all__ = ["Interpreter", "InterpreterConfig"]


class InterpreterConfig(Enum):
    """Whether tensors other than inputs and outputs can be read after a run."""

    kAllocationRecording = 0
    kPreserveAllTensors = 1


def _details(tensor: Tensor) -> dict[str, Any]:
    return {
        "dtype": tensor.dtype.type,
        "shape": np.array(tensor.shape, np.int32),
        "quantization_parameters": drop_in.quantization_parameters(tensor),
    }


class Interpreter:
    """Like the original, it refuses what TFLM cannot run."""

    def __init__(
        self,
        model_data: ModelSource | None,
        custom_op_registerers: Sequence[str] | None = None,
        arena_size: int | None = None,
        intrepreter_config: InterpreterConfig = InterpreterConfig.kAllocationRecording,
        alt_decompression_memory_size: int = 0,
    ) -> None:
        if model_data is None:
            raise BadValue("the model is None")
        if custom_op_registerers:
            fix = "Register the operator with microtwin.interpreter.register_custom_op"
            raise BadValue("custom_op_registerers name C++ symbols inside TFLM", fix=fix)
        with raising(BadValue):
            self._interpreter = _Interpreter(load_model(model_data))
        self._preserve_all = intrepreter_config.value == InterpreterConfig.kPreserveAllTensors.value
        self._session = drop_in.Session(self._interpreter, self._preserve_all)
        for finding in self._session.graph.findings_of(Verdict.TFLM_REFUSES):
            if finding.cause != Cause.CUSTOM:
                raise RuntimeFailure(finding.message, finding.location, finding.fix)
        head = self._interpreter.arena_bytes
        if arena_size is not None and arena_size < head:
            message = f"arena_size is {arena_size:,}, but the tensors alone need {head:,} bytes"
            raise RuntimeFailure(message, Location(self._interpreter.model.source))

    @classmethod
    def from_file(
        cls, model_path: str | os.PathLike[str] | None, *arguments: Any, **options: Any
    ) -> "Interpreter":
        return cls(model_path, *arguments, **options)

    @classmethod
    def from_bytes(cls, model_data: bytes | None, *arguments: Any, **options: Any) -> "Interpreter":
        return cls(model_data, *arguments, **options)

    def set_input(self, input_data: Any, index: int) -> None:
        self._session.set(self._port(self._interpreter.inputs, index).index, input_data)

    def invoke(self) -> int:
        self._session.invoke()
        return 0

    def get_output(self, index: int) -> Array:
        """Return a copy of an output. A scalar comes as a NumPy scalar, as from TFLM's package."""
        return np.array(self._session.view(self._port(self._interpreter.outputs, index).index))[()]

    def reset(self) -> int:
        """Reset the state. As in TFLM, CALL_ONCE does not run again, and its values are lost."""
        primitives = (node.primitive for node in self._session.graph.all_nodes)
        flags = [(p.called, p.called.copy()) for p in primitives if isinstance(p, CallOnce)]
        self._interpreter.reset()
        for flag, called in flags:
            flag[...] = called
        return 0

    def get_input_details(self, index: int) -> dict[str, Any]:
        return _details(self._port(self._interpreter.inputs, index))

    def get_output_details(self, index: int) -> dict[str, Any]:
        return _details(self._port(self._interpreter.outputs, index))

    def GetTensor(self, tensor_index: int, subgraph_index: int) -> dict[str, Any]:
        if not self._preserve_all:
            raise RuntimeFailure("GetTensor needs InterpreterConfig.kPreserveAllTensors")
        if subgraph_index != 0:
            raise BadValue("only the main subgraph's tensors are kept")
        values = self._session.view(tensor_index).copy()
        return {
            "dtype": values.dtype.type,
            "shape": np.array(values.shape, np.int32),
            "tensor_data": values[()],
        }

    def print_allocations(self) -> None:
        """Print the bytes of the tensors. TFLM's overhead depends on the device: see `memory`."""
        head = self._interpreter.arena_bytes
        print(f"[RecordingMicroAllocator] Arena allocation head {head} bytes", file=sys.stderr)

    @staticmethod
    def _port(tensors: Sequence[Tensor], index: int | None) -> Tensor:
        if index is None or not 0 <= index < len(tensors):
            raise BadValue(f"the index is {index}, but must be from 0 to {len(tensors) - 1}")
        return tensors[index]
