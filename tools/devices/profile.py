"""What a device profile holds. docs/memory.md describes its file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from microtwin.interpreter import Node, Verdict

Allocations = tuple[int | str, ...]
"""Sizes in bytes and names of formulas, in the order in which the kernel allocates them."""


@dataclass(frozen=True, slots=True)
class Sizes:
    """The bytes of TFLM's own structures under one ABI."""

    allocator: int
    resource_variables: int
    resource_variable: int
    model: int
    subgraph: int
    tensor: int
    node: int
    view: int
    quantization: int
    scratch_request: int
    lifetime: int
    planned_buffer: int


@dataclass(frozen=True, slots=True)
class Rule:
    """What one operator's kernel takes from the arena."""

    options: int = 0
    init: Allocations = ()
    prepare: Allocations = ()
    scratch: Allocations = ("reference",)
    views: tuple[int | str, ...] = ("inputs", "outputs")
    """The operands that Prepare opens: groups, or positions of inputs. Repeats count."""
    overrun: int = 0
    """How far Prepare's allocations may run into its last view without harm."""
    measured: bool = False
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields that differ, by the type of the first output."""


@dataclass(frozen=True, slots=True)
class Quirk:
    """A way in which the device's kernels depart from the reference kernels of the pinned TFLM."""

    operators: tuple[str, ...]
    verdict: Verdict
    message: str
    fix: str
    types: tuple[str, ...] = ()
    """Rows of `type_rules`; with none, any types."""
    when: str = "always"


@dataclass(frozen=True, slots=True, eq=False)
class Device:
    """A build of TFLM. Only the fields without an underscore are public."""

    name: str
    description: str
    tflm: str
    """The commit of TFLM that it describes."""
    abi: str
    kernels: str
    """The kernel library: "reference", "cmsis-nn" or another."""
    ram: int | None
    flash: int | None
    modelled: bool
    """False if the rules are those of another kernel library than the one that it names."""
    measured: bool
    """Whether its structure sizes were measured for this version and ABI."""
    _sizes: Sizes = field(repr=False)
    _rules: Mapping[str, Rule] = field(repr=False)
    _quirks: tuple[Quirk, ...] = field(repr=False)


def find_rule(device: Device, node: Node) -> Rule | None:
    rule = device._rules.get(node.name)
    if rule and node.outputs and node.output.type in rule.variants:
        return replace(rule, **rule.variants[node.output.type])
    return rule
