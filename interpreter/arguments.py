"""Matching the caller's arrays to a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.tensor import Array, Shape


def match_inputs(
    given: Sequence[Any], expected: Sequence[Tensor], source: str | None, batched: bool = False
) -> list[Array]:
    """Arrays given one by one, in one list, or in one dict by name.

    If `batched`, each has one more leading axis.
    """
    if len(given) == 1 and not isinstance(given[0], np.ndarray):
        given = _unpack(given[0], expected, source, batched)
    if len(given) != len(expected):
        wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in expected)
        message = f"got {len(given)} inputs, but the model takes {len(expected)}: {wanted}"
        raise InputError(message, Location(source))
    return [
        _match(value, tensor, source, batched)
        for value, tensor in zip(given, expected, strict=True)
    ]


def _unpack(
    value: Any, expected: Sequence[Tensor], source: str | None, batched: bool
) -> Sequence[Any]:
    if isinstance(value, Mapping):
        names = [tensor.name for tensor in expected]
        if set(value) != set(names):
            message = f"got the inputs {list(value)}, but the model takes {names}"
            raise InputError(message, Location(source))
        return [value[name] for name in names]
    if isinstance(value, list | tuple):
        if len(expected) != 1:
            return value
        rank = len(expected[0].shape) + batched
        if len(value) == 1 and isinstance(value[0], np.ndarray) and value[0].ndim == rank:
            return value
    return [value]


def _match(value: Any, tensor: Tensor, source: str | None, batched: bool) -> Array:
    where = Location(source, tensor=tensor.index, tensor_name=tensor.name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(
            f"got no array ({error}), but expects {tensor.describe()}", where
        ) from None
    shape: Shape = array.shape[batched:]
    convertible = _convertible(array, tensor, typed=isinstance(value, np.ndarray | np.generic))
    if convertible and shape == tensor.shape and array.ndim >= batched:
        return array.astype(tensor.dtype, copy=False)
    fix = None
    if array.dtype.kind == "f" and tensor.dtype.kind in "iu" and tensor.quantization:
        scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
        fix = f"Quantise real values with the scale {scale:.9g} and the zero point {zero_point}"
    wanted = f"a stack of {tensor.describe()}" if batched else tensor.describe()
    raise InputError(f"got {array.dtype.name}{list(array.shape)}, but expects {wanted}", where, fix)


def _convertible(array: Array, tensor: Tensor, typed: bool) -> bool:
    """Floats may narrow. An array of other integers is refused: uint8 for int8 is a mistake."""
    if array.dtype.name == tensor.dtype.name or array.dtype.kind == tensor.dtype.kind == "f":
        return True
    if typed or array.dtype.kind not in "iu":
        return False
    return tensor.dtype.kind == "f" or np.array_equal(array.astype(tensor.dtype), array)
