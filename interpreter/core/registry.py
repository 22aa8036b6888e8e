"""The two dispatch tables, keyed by integer opcode, and the decorators that fill them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Execute, Operands
from microtwin.interpreter.core.traits import ALL_DATA, FIRST_IS_DATA, Roles, Trait
from microtwin.schema import MicrotwinError

FALLBACK = "fallback"
NATIVE = "native"

Configure = Callable[[Node], Any]
Variant = Callable[[Node], Execute | None]
"""Gives a configured node's execute step for one target, or None to decline the node."""


class Decline(MicrotwinError):
    """Raise this from a target's `configure` to leave the node to the fallback."""

    def __init__(self, message: str = "declined") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class Registration:
    configure: Configure
    types: tuple[str, ...]
    """What TFLM accepts, as rows of `type_rules`."""
    extra_types: tuple[str, ...] = ()
    """What only we accept."""
    inplace: tuple[int, ...] = ()
    """The inputs that the first output may overwrite as it goes."""
    pure: bool = True
    """Whether the outputs follow from the inputs alone, so that constant ones can be folded."""
    traits: Trait = Trait.NONE
    roles: Roles = FIRST_IS_DATA


CONFIGURE: dict[int, Registration] = {}
EXECUTE: dict[int, dict[str, Variant]] = defaultdict(dict)

ConfigureT = TypeVar("ConfigureT", bound=Configure)
ExecuteT = TypeVar("ExecuteT", bound=Callable[[Any, Operands], None])


def traits_of(opcode: int) -> Trait:
    """Return a builtin operator's traits. Custom and unknown operators have none."""
    return CONFIGURE[opcode].traits if opcode in CONFIGURE else Trait.NONE


def roles_of(opcode: int) -> Roles:
    """Return the roles of an operator's inputs. Those of a custom operator are all data."""
    return CONFIGURE[opcode].roles if opcode in CONFIGURE else ALL_DATA


def configures(
    *opcodes: int,
    types: Sequence[str] = (),
    extra_types: Sequence[str] = (),
    inplace: Sequence[int] = (),
    pure: bool = True,
    traits: Trait = Trait.NONE,
    roles: Roles = FIRST_IS_DATA,
) -> Callable[[ConfigureT], ConfigureT]:
    """Register `configure(node) -> params`, which runs once the operand types have matched."""

    def register(configure: ConfigureT) -> ConfigureT:
        for opcode in opcodes:
            assert opcode not in CONFIGURE, f"{opcode!r} is registered twice"
            CONFIGURE[opcode] = Registration(
                configure, tuple(types), tuple(extra_types), tuple(inplace), pure, traits, roles
            )
        return configure

    return register


def executes(*opcodes: int) -> Callable[[ExecuteT], ExecuteT]:
    """Register `execute(params, io)` as the fallback variant."""

    def register(execute: ExecuteT) -> ExecuteT:
        for opcode in opcodes:
            EXECUTE[opcode][FALLBACK] = lambda node: partial(execute, node.params)
        return execute

    return register
