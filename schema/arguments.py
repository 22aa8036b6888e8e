"""Naming the wrong argument of a public function, in place of a failure deep inside it."""

import reprlib
from collections.abc import Callable
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from microtwin.schema.errors import UsageError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NUMBERS: dict[type, type] = {int: Integral, float: Real}


def names_wrong_arguments(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Turn a TypeError into a UsageError if an argument does not match its annotation."""

    @wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            hints = get_type_hints(function)
            for name, value in signature(function).bind(*args, **kwargs).arguments.items():
                kinds = _kinds(hints[name])
                if not isinstance(value, tuple(_NUMBERS.get(kind, kind) for kind in kinds)):
                    names = ("None" if kind is NoneType else kind.__name__ for kind in kinds)
                    message = f"{name} cannot be {reprlib.repr(value)}"
                    raise UsageError(message, fix=f"It takes {' or '.join(names)}") from error
            raise

    return guarded


def _kinds(hint: Any) -> list[type]:
    """Return the classes that an annotation allows.

    `object` stands for what `isinstance` cannot tell.
    """
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType):
        return [kind for member in get_args(hint) for kind in _kinds(member)]
    is_plain = isinstance(origin, type) and not getattr(origin, "_is_protocol", False)
    return [origin if is_plain and origin is not Any else object]
