"""Calls of kernels, as data.

A descriptor is a row of int64: the kernel's address, the row's length in bytes, then the fields.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.backends.llvm.workspace import Workspace, address_of
from microtwin.interpreter.core.node import Node
from microtwin.schema import Array

HEADER_WORDS = 2


@dataclass(slots=True, eq=False)
class Descriptors:
    """One node's. Some fields still lack the address of an operand."""

    isa: Isa
    words: list[int]
    pending: dict[int, int]
    """For those fields, what each points into: an index into inputs, outputs and workspace."""
    sizes: list[int]
    """The bytes of each input and output, on which the proofs of all accesses rest."""
    workspace: Workspace
    resident: list[Array]
    """What else they point into."""
    multiply_adds: int
    for_samples: Callable[[int], Descriptors | None] | None
    """Lowers the node again for stacks of that many samples, if that shares work among them."""
    after: Callable[[Node], Descriptors | None] | None
    """Lowers the node again, if it can do better when that one runs natively just before."""


Bound = tuple[Descriptors, list[Array]]
"""With the inputs and outputs."""


def link_table(steps: Sequence[Bound], working: Array) -> Array:
    """Return the descriptors in order, and a zero after them."""
    table, working_address = [], address_of(working)
    for step, operands in steps:
        assert [x.nbytes if x.flags.c_contiguous else -1 for x in operands] == step.sizes
        words, addresses = step.words.copy(), {len(operands): working_address}
        for position, slot in step.pending.items():
            if slot not in addresses:
                addresses[slot] = address_of(operands[slot])
            words[position] += addresses[slot]
        table += words
    return np.array([*table, 0], np.int64)
