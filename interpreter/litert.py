"""A stand-in for `ai_edge_litert.interpreter` and `tf.lite`, computing as TFLM does."""

import os
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from microtwin.interpreter import interpreter
from microtwin.interpreter.drop_in import (
    BadValue,
    Failure,
    Session,
    quantization_parameters,
    raising,
)
from microtwin.schema import Location, Signature, Tensor, load_model
from microtwin.schema.tensor import Array

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner"]

Details = dict[str, Any]


class OpResolverType(Enum):
    """Accepted and ignored: there is one set of results."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def _details(tensor: Tensor) -> Details:
    found = tensor.quantization
    per_tensor = (found.scale, found.zero_point) if found and not found.per_channel else (0.0, 0)
    return {
        "name": tensor.name,
        "index": tensor.index,
        "shape": np.array(tensor.shape, np.int32),
        "shape_signature": np.array(tensor.shape_signature or tensor.shape, np.int32),
        "dtype": np.object_ if tensor.type == "resource" else tensor.dtype.type,
        "quantization": per_tensor,
        "quantization_parameters": quantization_parameters(tensor) | {"block_size": 0},
        "sparsity_parameters": {},
    }


class SignatureRunner:
    def __init__(self, session: Session, signature: Signature) -> None:
        self._session = session
        self._signature = signature

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        signature, session = self._signature, self._session
        if inputs.keys() != signature.inputs.keys():
            raise BadValue(f"got {sorted(inputs)}, but the inputs are {sorted(signature.inputs)}")
        for name, value in inputs.items():
            session.set(signature.inputs[name], value)
        session.invoke()
        return {
            name: session.view(index).copy() for name, index in sorted(signature.outputs.items())
        }

    def get_input_details(self) -> dict[str, Details]:
        return {
            n: _details(self._session.tensor(i)) for n, i in sorted(self._signature.inputs.items())
        }

    def get_output_details(self) -> dict[str, Details]:
        return {
            n: _details(self._session.tensor(i)) for n, i in sorted(self._signature.outputs.items())
        }


class Interpreter:
    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise BadValue("give either model_path or model_content")
        if experimental_delegates:
            raise BadValue("a microcontroller's interpreter has no delegates")
        with raising(BadValue):
            self._model = load_model(source)
        self._preserve_all = experimental_preserve_all_tensors
        self._sessions: dict[int, Session] = {}

    def allocate_tensors(self) -> None:
        self._model = self._session(None).graph.model

    def num_subgraphs(self) -> int:
        return len(self._model.subgraphs)

    def get_input_details(self) -> list[Details]:
        return [_details(self._model.main.tensors[index]) for index in self._model.main.inputs]

    def get_output_details(self) -> list[Details]:
        return [_details(self._model.main.tensors[index]) for index in self._model.main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        if not 0 <= subgraph_index < self.num_subgraphs():
            raise BadValue(f"there is no subgraph {subgraph_index}, only {self.num_subgraphs()}")
        return [_details(tensor) for tensor in self._model.subgraphs[subgraph_index].tensors]

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        """Only to the shape that the tensor already has."""
        tensor = self._session(None).tensor(input_index)
        if tuple(tensor_size) != tensor.shape:
            raise BadValue(
                f"is {tensor.describe()}, and a static interpreter cannot resize it to "
                f"{[int(extent) for extent in tensor_size]}",
                self._model.locate(0, tensor=tensor),
                "Invoke once for each sample, or convert the model with that shape",
            )

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._allocated(BadValue).set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A scalar tensor comes as a NumPy scalar, as from LiteRT."""
        copy: Array = self._allocated(BadValue, subgraph_index).view(tensor_index).copy()[()]
        return copy

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        return lambda: self._allocated(BadValue).view(tensor_index)

    def invoke(self) -> None:
        self._allocated(Failure).invoke()

    def reset_all_variables(self) -> None:
        """As in LiteRT, variable tensors only: resource variables keep their values."""
        for session in self._sessions.values():
            session.graph.state.reset_arrays(session.graph.variables.values())

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            signature.key: {
                "inputs": sorted(signature.inputs),
                "outputs": sorted(signature.outputs),
            }
            for signature in self._model.signatures
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        chosen = [s for s in self._model.signatures if signature_key in (None, s.key)]
        if len(chosen) != 1:
            keys = list(self.get_signature_list())
            message = f"signature_key is {signature_key!r}, but the signatures are {keys}"
            raise BadValue(message, Location(self._model.source))
        return SignatureRunner(self._session(chosen[0]), chosen[0])

    def _session(self, signature: Signature | None) -> Session:
        subgraph = signature.subgraph if signature else 0
        if subgraph not in self._sessions:
            chosen = interpreter.Interpreter(
                self._model, signature=signature.key if signature else None
            )
            session = Session(chosen, self._preserve_all)
            if self._sessions and session.graph.state.resources:
                raise Failure(
                    "its signatures share resource variables, which needs one interpreter for all",
                    Location(self._model.source),
                    "Use a single signature, as TFLM does",
                )
            self._sessions[subgraph] = session
        return self._sessions[subgraph]

    def _allocated(self, error: type[BadValue | Failure], subgraph: int = 0) -> Session:
        if subgraph not in self._sessions:
            raise error(f"subgraph {subgraph} is not allocated", fix="Call allocate_tensors first")
        return self._sessions[subgraph]
