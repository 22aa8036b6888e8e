"""What a kernel takes from the arena, as a rule that can be evaluated without running it."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from microtwin.interpreter import Node
from microtwin.schema import Op, Tensor

WORD = 4
"""An int, a pointer and an int32."""

Formula = Callable[[Node], list[int]]
"""The sizes in bytes of some allocations on a 32-bit core. The node has been configured."""
Requests = tuple[int | Formula, ...]
"""Sizes in bytes and formulas, in the order in which the kernel allocates them."""
Views = tuple[int | str, ...]
"""The operands opened as temporary TfLiteTensors: positions of inputs, "inputs" or "outputs"."""


class RuleChange(TypedDict, total=False):
    """Some fields of a `Rule`. Those under a type hold only if the first output has that type."""

    options: int
    packed_options: bool
    init: Requests
    prepare: Requests
    scratch: Requests
    views: Views
    invoke: Views
    overrun: int
    spill: int
    view_bytes: int | None
    int8: "RuleChange"
    int16: "RuleChange"
    float32: "RuleChange"


Operators = Op | str | tuple[Op | str, ...]
"""One operator or several. A string is the name of a custom operator, or comes from a user."""
Changes = Mapping[Operators, RuleChange]


def requested(node: Node) -> list[int]:
    """Return the scratch that the reference kernel, or a user's own, requests."""
    return node.scratch


@dataclass(frozen=True, slots=True)
class Rule:
    options: int = 0
    packed_options: bool = False
    """Whether the options are all bytes, and so unaligned, although they fill whole words."""
    init: Requests = ()
    prepare: Requests = ()
    scratch: Requests = (requested,)
    views: Views = ("inputs", "outputs")
    """The operands that Prepare opens. Repeats count."""
    invoke: Views = ()
    """Those that Invoke opens, for which the arena needs room between its head and tail."""
    overrun: int = 0
    """How far Prepare's allocations may run into its last view without harm."""
    spill: int = 0
    """How many bytes the kernel writes beyond what its Init allocated."""
    view_bytes: int | None = None
    """What Prepare borrows, where that was measured and `views` does not give it."""
    measured: bool = False
    variants: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The fields that differ, by the type of the first output."""
    layers: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The layers that a probe saw, by `layer_form`, with the fields that differ for each."""

    def for_node(self, node: Node) -> "Rule":
        change = self.variants.get(node.output.type) if self.variants and node.outputs else None
        if self.layers:
            change = (change or {}) | self.layers.get(layer_form(node), {})
        return replace(self, **change) if change else self


def layer_form(node: Node) -> str:
    """Return all that a kernel's allocations depend on. Profiles store it; it must not change."""

    def operand(tensor: Tensor) -> str:
        scales = f"*{scale_count(tensor)}" if scale_count(tensor) > 1 else ""
        return f"{'const ' * (tensor.data is not None)}{tensor.describe()}{scales}"

    inputs = map(node.optional_input, range(len(node.operator.inputs)))
    takes = ", ".join(operand(tensor) if tensor else "-" for tensor in inputs)
    options = [f"{k}={v}" for k, v in sorted(node.options.items()) if isinstance(v, int) and v]
    options += [f"{zlib.crc32(node.userdata):08x}"] if node.userdata else []
    return " ".join([takes, "->", ", ".join(map(operand, node.outputs)), *options])


def operator_names(operators: Operators) -> list[str]:
    listed = operators if isinstance(operators, tuple) else (operators,)
    return [operator.name if isinstance(operator, Op) else operator for operator in listed]


def amend(rule: Rule, change: Mapping[str, Any]) -> Rule:
    """Return the rule with a `RuleChange` laid over it."""
    fields, variants = {}, dict(rule.variants)
    for key, value in change.items():
        if not isinstance(value, dict):
            fields[key] = value
        elif value:
            variants[key] = variants.get(key, {}) | value
    return replace(rule, variants=variants, **fields)


def layered_rules(*layers: Changes) -> dict[str, Rule]:
    """Return each operator's measured rule, with each layer's changes laid over the earlier."""
    rules: dict[str, Rule] = {}
    for operators, change in (entry for layer in layers for entry in layer.items()):
        for name in operator_names(operators):
            rules[name] = amend(rules.get(name, Rule(measured=True)), change)
    return rules


def int_array(length: int) -> int:
    """Return the bytes of a TfLiteIntArray: its length, then its values."""
    return WORD * (1 + length)


def stored_output(node: Node) -> Tensor:
    """Return the first output with the shape that TFLM reads, before any inference of ours."""
    return node.graph.stored_model.subgraphs[node.subgraph].tensors[node.output.index]


def is_undilated(node: Node) -> bool:
    """Return whether a convolution is undilated, as the libraries' fast kernels need."""
    return bool(node.options.dilation_h_factor == node.options.dilation_w_factor == 1)


def scale_count(tensor: Tensor) -> int:
    quantization = tensor.quantization
    return len(quantization.scales) if quantization and quantization.has_zero_points else 0
