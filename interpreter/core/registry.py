"""The two dispatch tables, keyed by integer opcode, and the decorators that fill them."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Execute, Operands
from microtwin.interpreter.core.primitives import Primitive
from microtwin.interpreter.core.traits import ALL_DATA, FIRST_IS_DATA, Roles, Trait
from microtwin.schema import Array, MicrotwinError

FALLBACK = "fallback"
NATIVE = "native"

Configure = Callable[[Node], Primitive]
Backend = Callable[[Node], Execute | None]
"""Returns the execute step of a configured node, or None to decline the node."""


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
CONFIGURE_CUSTOM: dict[str, Registration] = {}
"""The custom operators that microtwin ships, by name."""
BACKENDS: dict[str, Backend] = {}
"""The targets that go by a node's primitive, and so serve every opcode."""
EXECUTE: dict[int, ChainMap[str, Backend]] = defaultdict(lambda: ChainMap({}, BACKENDS))
"""For each opcode, its targets by name: those that users registered for it, and the back ends."""

ConfigureT = TypeVar("ConfigureT", bound=Configure)


def traits_of(opcode: int) -> Trait:
    """Return a builtin operator's traits. Custom and unknown operators have none."""
    return CONFIGURE[opcode].traits if opcode in CONFIGURE else Trait.NONE


def roles_of(opcode: int) -> Roles:
    """Return the roles of an operator's inputs. Those of a custom operator are all data."""
    return CONFIGURE[opcode].roles if opcode in CONFIGURE else ALL_DATA


def configures(
    *operators: int | str,
    types: Sequence[str] = (),
    extra_types: Sequence[str] = (),
    inplace: Sequence[int] = (),
    pure: bool = True,
    traits: Trait = Trait.NONE,
    roles: Roles = FIRST_IS_DATA,
) -> Callable[[ConfigureT], ConfigureT]:
    """Register `configure(node) -> Primitive` for opcodes, or for names of custom operators.

    It runs once the operand types have matched.
    """

    def register(configure: ConfigureT) -> ConfigureT:
        rows = tuple(types), tuple(extra_types)
        for key in operators:
            table: dict[Any, Registration] = CONFIGURE_CUSTOM if isinstance(key, str) else CONFIGURE
            assert key not in table, f"{key!r} is registered twice"
            table[key] = Registration(configure, *rows, tuple(inplace), pure, traits, roles)
        return configure

    return register


def execute_once(node: Node, inputs: list[Array], outputs: list[Array]) -> None:
    """Run a node that calls no subgraph on these arrays, with the NumPy back end."""
    execute = EXECUTE[node.operator.opcode][FALLBACK](node)
    assert execute is not None
    scratch = [np.zeros(size, np.uint8) for size in node.scratch]
    execute(Operands(node, inputs, outputs, scratch))
