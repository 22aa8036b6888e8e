"""Matching the caller's arrays to a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from microtwin.schema import Array, InputError, Location, Shape, Tensor


def match_inputs(
    given: Sequence[Any], expected: Sequence[Tensor], source: str | None, batched: bool = False
) -> list[Array]:
    """Return checked arrays from those given one by one, in one list, or in one dict by name.

    If `batched`, each has one more leading axis, which may take the place of a batch axis of 1.
    """
    if len(given) == 1 and not isinstance(given[0], np.ndarray):
        given = _unpack(given[0], expected, source, batched)
    if len(given) != len(expected):
        wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in expected)
        message = f"got {len(given)} inputs, but the model takes {len(expected)}: {wanted}"
        raise InputError(message, Location(source))
    return [_match(*pair, source, batched) for pair in zip(given, expected, strict=True)]


def _unpack(
    value: Any, expected: Sequence[Tensor], source: str | None, batched: bool
) -> Sequence[Any]:
    if isinstance(value, Mapping):
        names = [tensor.name for tensor in expected]
        signed = [tensor.signature_name or tensor.name for tensor in expected]
        for scheme in (names, signed):
            if set(value) == set(scheme):
                return [value[name] for name in scheme]
        message = f"got the inputs {list(value)}, but the model takes {signed}"
        raise InputError(message, Location(source))
    if isinstance(value, list | tuple):
        if len(expected) != 1:
            return value
        shape = expected[0].shape
        first = value[0] if len(value) == 1 else None
        if isinstance(first, np.ndarray) and (
            first.ndim == len(shape) + batched
            or (batched and first.shape != shape and _lacks_batch_axis(first, expected[0]))
        ):
            return value
    return [value]


def _match(value: Any, tensor: Tensor, source: str | None, batched: bool) -> Array:
    if type(value) is np.ndarray and value.dtype == tensor.dtype and value.ndim >= batched:
        if value.shape[batched:] == tensor.shape:
            return np.asarray(value)
        if batched and _lacks_batch_axis(value, tensor):
            return np.asarray(value[:, np.newaxis])
    where = Location(source, tensor=tensor.index, tensor_name=tensor.name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        message = f"got no array ({error}), but expects {tensor.describe()}"
        raise InputError(message, where) from None
    given = f"{array.dtype.name}{list(array.shape)}"
    if batched and _lacks_batch_axis(array, tensor):
        array = array[:, np.newaxis]
    shape: Shape = array.shape[batched:]
    convertible = _convertible(array, tensor, typed=isinstance(value, np.ndarray | np.generic))
    if convertible and shape == tensor.shape and array.ndim >= batched:
        return array.astype(tensor.dtype, copy=False)
    fix = None
    if array.dtype.kind == "f" and tensor.dtype.kind in "iu" and tensor.quantization:
        scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
        fix = (
            f"Quantise real values with the scale {scale:.9g} and the zero point {zero_point}, "
            "as microtwin.quantize(values, tensor) does"
        )
    wanted = f"a stack of {tensor.describe()}" if batched else tensor.describe()
    raise InputError(f"got {given}, but expects {wanted}", where, fix)


def _lacks_batch_axis(stack: Array, tensor: Tensor) -> bool:
    return stack.ndim > 0 and (1, *stack.shape[1:]) == tensor.shape


def _convertible(array: Array, tensor: Tensor, typed: bool) -> bool:
    """Return whether it may be converted. Floats may narrow, but uint8 for int8 is a mistake."""
    if array.dtype.name == tensor.dtype.name or array.dtype.kind == tensor.dtype.kind == "f":
        return True
    if typed or array.dtype.kind not in "iu":
        return False
    return tensor.dtype.kind == "f" or np.array_equal(array.astype(tensor.dtype), array)
