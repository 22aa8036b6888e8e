"""A stand-in for `ai_edge_litert.interpreter` and `tf.lite`, computing as TFLM does."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from microtwin.interpreter import drop_in
from microtwin.interpreter.drop_in import BadValue, RuntimeFailure, Session, raising
from microtwin.schema import Array, Location, Shape, Signature, Subgraph, Tensor, load_model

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
        "quantization_parameters": drop_in.quantization_parameters(tensor) | {"block_size": 0},
        "sparsity_parameters": {},
    }


class SignatureRunner:
    """Calls a signature with its inputs by name. They may have another batch size."""

    def __init__(
        self, signature: Signature, session_for: Callable[[Mapping[int, Shape]], Session]
    ) -> None:
        self._signature = signature
        self._session_for = session_for

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        signature = self._signature
        if inputs.keys() != signature.inputs.keys():
            raise BadValue(f"got {sorted(inputs)}, but the inputs are {sorted(signature.inputs)}")
        session = self._session_for({signature.inputs[n]: np.shape(x) for n, x in inputs.items()})
        for name, value in inputs.items():
            session.set(signature.inputs[name], value)
        session.invoke()
        outputs = sorted(signature.outputs.items())
        return {name: session.view(index).copy() for name, index in outputs}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._signature.inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._signature.outputs)

    def _details(self, ports: Mapping[str, int]) -> dict[str, Details]:
        session = self._session_for({})
        return {name: _details(session.tensor(index)) for name, index in sorted(ports.items())}


class Interpreter:
    """LiteRT's interface, with TFLM's numbers."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *ignored: bool,
        **experimental: object,
    ) -> None:
        """Load a model. The other `experimental_*` options change nothing here."""
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter() got an unexpected keyword argument {unknown[0]!r}")
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise BadValue("give either model_path or model_content")
        if experimental_delegates:
            raise BadValue("a microcontroller's interpreter has no delegates")
        with raising(BadValue):
            self._model = load_model(source)
        self._preserve_all = experimental_preserve_all_tensors
        self._sessions: dict[int, Session] = {}
        self._batches: dict[int, dict[int, int]] = defaultdict(dict)
        """By subgraph, the inputs that have been resized."""

    def allocate_tensors(self) -> None:
        self._session(None)

    def num_subgraphs(self) -> int:
        return len(self._model.subgraphs)

    def get_input_details(self) -> list[Details]:
        return [_details(self._tensor(0, index)) for index in self._model.main.inputs]

    def get_output_details(self) -> list[Details]:
        return [_details(self._tensor(0, index)) for index in self._model.main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        indices = range(len(self._subgraph(subgraph_index).tensors))
        return [_details(self._tensor(subgraph_index, index)) for index in indices]

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        """Change an input's batch size, which is its first axis."""
        self._resize(0, input_index, tuple(map(int, tensor_size)), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._allocated(BadValue).set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """Return a copy of a tensor. A scalar comes as a NumPy scalar, as from LiteRT."""
        copy: Array = self._view(subgraph_index, tensor_index).copy()[()]
        return copy

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        return lambda: self._view(0, tensor_index)

    def invoke(self) -> None:
        self._allocated(RuntimeFailure).invoke()

    def reset_all_variables(self) -> None:
        """Reset the variable tensors. As in LiteRT, resource variables keep their values."""
        for session in self._sessions.values():
            session.graph.state.reset_arrays(session.graph.variables.values())

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._model.signatures
        return {
            s.key: {"inputs": sorted(s.inputs), "outputs": sorted(s.outputs)} for s in signatures
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        chosen = [s for s in self._model.signatures if signature_key in (None, s.key)]
        if len(chosen) != 1:
            keys = list(self.get_signature_list())
            message = f"signature_key is {signature_key!r}, but the signatures are {keys}"
            raise BadValue(message, Location(self._model.source))
        (signature,) = chosen

        def session_for(shapes: Mapping[int, Shape]) -> Session:
            for index, shape in shapes.items():
                self._resize(signature.subgraph, index, shape, strict=False)
            return self._session(signature)

        self._session(signature)  # A model that cannot run fails now, not at the first call.
        return SignatureRunner(signature, session_for)

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < self.num_subgraphs():
            raise BadValue(f"there is no subgraph {index}, only {self.num_subgraphs()}")
        return self._model.subgraphs[index]

    def _tensor(self, subgraph: int, index: int) -> Tensor:
        """Return a tensor with its current shape."""
        tensors = self._subgraph(subgraph).tensors
        if not 0 <= index < len(tensors):
            raise BadValue(f"there is no tensor {index}, only {len(tensors)}")
        stored = tensors[index]
        if subgraph in self._sessions:
            shape = self._sessions[subgraph].tensor(index).shape
            return replace(stored, shape=shape)
        batch = self._batches[subgraph].get(index)
        return drop_in.with_batch(stored, batch) if batch else stored

    def _view(self, subgraph: int, index: int) -> Array:
        constant = self._tensor(subgraph, index).values()
        return self._allocated(BadValue, subgraph).view(index) if constant is None else constant

    def _resize(self, subgraph: int, index: int, shape: Shape, strict: bool) -> None:
        if shape == self._tensor(subgraph, index).shape:
            return
        stored = self._subgraph(subgraph).tensors[index]
        is_batch = len(shape) == len(stored.shape) and shape[1:] == stored.shape[1:]
        is_fixed = strict and (stored.shape_signature or stored.shape)[:1] != (-1,)
        if not is_batch or shape[0] < 1 or is_fixed or index not in self._subgraph(subgraph).inputs:
            raise (RuntimeFailure if is_fixed else BadValue)(
                f"is {stored.describe()}, and microtwin cannot resize it to {list(shape)}",
                self._model.locate(subgraph, tensor=stored),
                "Change only an input's first axis, without strict, or convert the model anew",
            )
        self._sessions.pop(subgraph, None)
        self._batches[subgraph][index] = shape[0]
        if shape == stored.shape:
            del self._batches[subgraph][index]

    def _session(self, signature: Signature | None) -> Session:
        subgraph = signature.subgraph if signature else 0
        if subgraph not in self._sessions:
            key, batches = signature.key if signature else None, self._batches[subgraph]
            session = drop_in.open_session(self._model, subgraph, key, batches, self._preserve_all)
            if self._sessions and session.graph.state.resources:
                raise RuntimeFailure(
                    "its signatures share resource variables, which needs one interpreter for all",
                    Location(self._model.source),
                    "Use a single signature, as TFLM does",
                )
            self._sessions[subgraph] = session
        return self._sessions[subgraph]

    def _allocated(self, error: type[BadValue | RuntimeFailure], subgraph: int = 0) -> Session:
        if subgraph not in self._sessions:
            raise error(f"subgraph {subgraph} is not allocated", fix="Call allocate_tensors first")
        return self._sessions[subgraph]
