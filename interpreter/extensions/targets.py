"""Choosing each node's execute variant."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from microtwin.interpreter.core import Execute, Node, custom
from microtwin.interpreter.core.custom import KernelSource
from microtwin.interpreter.core.operands import write_folded
from microtwin.interpreter.core.plugins import load_installed_plugins
from microtwin.interpreter.core.registry import CONFIGURE, EXECUTE, FALLBACK, NATIVE, Decline
from microtwin.schema import Op, UsageError

TargetChoice = str | Mapping[str, str] | None
"""One target for all, or {operator name: target} with "*" for the rest."""

_VARIABLE = "MICROTWIN_KERNEL"
_EVERY_OPERATOR = "*"


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    node: Node
    target: str
    execute: Execute


def known_targets() -> list[str]:
    return sorted({FALLBACK, NATIVE, *(name for variants in EXECUTE.values() for name in variants)})


def _builtin(name: str) -> Op:
    if name not in Op.__members__ or Op[name] not in CONFIGURE:
        raise UsageError(f"unknown builtin operator {name!r}", fix="Use a name such as CONV_2D")
    return Op[name]


def register_kernel(operator: str, target: str, kernel: KernelSource) -> None:
    """Register another implementation of a builtin operator, for the whole process."""
    variants, chosen = EXECUTE[_builtin(operator)], custom.kernel_class(kernel)
    if target in (FALLBACK, NATIVE, *variants):
        raise UsageError(f"the target {target!r} is already taken for {operator}")

    def variant(node: Node) -> Execute | None:
        # The builtin's in-place safety and scratch describe the builtin's loops, not these.
        builtin = node.inplace_inputs, node.scratch
        node.inplace_inputs, node.scratch = (), []
        try:
            return partial(custom.execute_kernel, custom.instantiate(chosen, node))
        except Decline:
            node.inplace_inputs, node.scratch = builtin
            return None

    variants[target] = variant


class TargetSelector:
    """Chooses each node's target.

    In falling precedence: the argument for an operator, the argument for all, the environment for
    an operator, the environment for all, the default.
    """

    def __init__(self, choice: TargetChoice) -> None:
        load_installed_plugins()
        argument = {_EVERY_OPERATOR: choice} if isinstance(choice, str) else dict(choice or {})
        environment = {
            name.removeprefix(_VARIABLE).removeprefix("_") or _EVERY_OPERATOR: target
            for name in os.environ
            if f"{name}_".startswith(f"{_VARIABLE}_") and (target := os.environ[name])
        }
        self.choices = argument if _EVERY_OPERATOR in argument else environment | argument
        for operator, target in self.choices.items():
            if operator != _EVERY_OPERATOR:
                _builtin(operator)
            if target not in known_targets():
                fix = f"Use one of: {', '.join(known_targets())}"
                raise UsageError(f"unknown target {target!r}", fix=fix)

    def step(self, node: Node, default: str) -> Step:
        target = self.choices.get(node.name) or self.choices.get(_EVERY_OPERATOR, default)
        variants = EXECUTE[node.operator.opcode]
        if target == NATIVE and not _load_native():
            target = FALLBACK
        execute = variants[target](node) if target != FALLBACK and target in variants else None
        if execute is not None:
            return Step(node, target, execute)
        execute = write_folded if node.folded else variants[FALLBACK](node)
        assert execute is not None
        return Step(node, FALLBACK, execute)


@cache
def _load_native() -> bool:
    """Load LLVM and the native back end. Where they cannot run, say so once and return False."""
    try:
        from microtwin.interpreter.backends.llvm.codegen import isa
    except (ImportError, OSError) as error:
        reason = f"llvmlite cannot be loaded ({error})"
    else:
        if isa.architecture() in isa.ARCHITECTURES:
            return True
        reason = f"the native kernels do not support {isa.architecture()}"
    warnings.warn(f"{reason}, so models run on NumPy: the same integers, but slower", stacklevel=2)
    return False
