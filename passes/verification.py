"""The checks that a rewritten model must pass before anyone gets it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from microtwin import schema
from microtwin.devices import Device, device_findings
from microtwin.interpreter import Finding, Graph, Interpreter
from microtwin.passes.rewrite import Rewrite
from microtwin.passes.tolerance import FLOAT_TOLERANCE, value_scales
from microtwin.schema import DEFAULT_LIMITS, Array, Limits, Location, MicrotwinError, Model, Tensor
from microtwin.static_alloc import plan_greedy

RUNS = 3

Draw = Callable[[Sequence[Tensor], int], Sequence[Sequence[Array]]]
"""Gives the inputs of so many runs."""


@dataclass(frozen=True, slots=True)
class Verified:
    graph: Graph
    """The graph of the new file as read back. Its bytes are `graph.model.data`."""
    runs: int
    """How many runs gave outputs to compare. Random inputs, such as indices, may fail."""


def written(model: Model, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Write an edited model, and return it as read back and validated."""
    if model.data:
        return model
    return schema.read_model(schema.write_model(model), model.source, limits)


def verify(
    old: Model, rewrite: Rewrite, device: Device, draw: Draw, limits: Limits = DEFAULT_LIMITS
) -> Verified:
    """Write the new model, and run it beside the old one, from each entry point.

    Raises if an output or a tensor that both have differs, or if the device gains a finding.
    """
    arithmetic = device.build.arithmetic
    rewrite = replace(rewrite, model=written(rewrite.model, limits))
    graphs = [Graph(model, arithmetic=arithmetic, limits=limits) for model in (old, rewrite.model)]
    before, after = (device_findings(graph, device) for graph in graphs)
    for finding in added_findings(before, after, rewrite):
        raise _fault(old, f"adds a finding on {device.name}: {finding}")
    return Verified(graphs[1], compare(old, rewrite, arithmetic, draw, limits))


def compare(old: Model, rewrite: Rewrite, arithmetic: str, draw: Draw, limits: Limits) -> int:
    """Run both models, and raise if they differ. Return how many runs could be compared."""
    entries = {s.subgraph: s.key for s in old.signatures if s.subgraph} | {0: None}
    for subgraph, signature in entries.items():
        settings: dict[str, Any] = {"arithmetic": arithmetic, "signature": signature}
        # So few runs repay compiling only for a large model, as its kernels are not yet cached.
        settings |= {"limits": limits, "expected_runs": 1}
        # The old file's own plan, if it has one, may be the very thing that needs mending.
        before = Interpreter(old, planner=plan_greedy, **settings)
        after = Interpreter(rewrite.model, **settings)
        runs = _compare(before, after, rewrite.origins.surviving(subgraph), draw)
    return runs


def finding_kind(finding: Finding, where: Location) -> tuple[object, ...]:
    """Return a key that is equal for the same finding in two models, given its place in one."""
    return finding.verdict, finding.cause, finding.defect, where.subgraph, where.operator


def added_findings(
    old: Sequence[Finding], new: Sequence[Finding], rewrite: Rewrite
) -> Iterator[Finding]:
    """Yield the new model's findings that the old one does not have at the same operator."""
    known = {finding_kind(finding, finding.location) for finding in old}
    return (f for f in new if finding_kind(f, rewrite.trace(f.location)) not in known)


def _compare(before: Interpreter, after: Interpreter, surviving: dict[int, int], draw: Draw) -> int:
    compared = 0
    for inputs in draw(before.inputs, RUNS):
        try:
            layers = {} if compared else before.trace(*inputs)
            expected = before.run(*inputs)
        except schema.ExecutionError:
            before.reset()
            after.reset()
            continue
        if not compared:
            _compare_layers(before, layers, after.trace(*inputs), surviving)
        for position, (found, wanted) in enumerate(zip(after.run(*inputs), expected, strict=True)):
            if not _same(found, wanted):
                raise _fault(before.model, f"changes output {position}")
        compared += 1
    return compared


def _compare_layers(
    before: Interpreter, old: dict[int, Array], new: dict[int, Array], surviving: dict[int, int]
) -> None:
    """Compare the tensors that both have, since a classifier's output can hide a wrong layer."""
    subgraph = before.model.subgraphs[before.graph.entry]
    for op in subgraph.operators:
        for index in op.outputs:
            if index in old and surviving.get(index) in new:
                # A difference of large floats is as uncertain as they are.
                operand = max((_magnitude(old[i]) for i in op.inputs if i in old), default=0)
                if not _same(new[surviving[index]], old[index], operand / 10):
                    where = before.model.locate(subgraph.index, op, subgraph.tensors[index])
                    raise _fault(before.model, "changes this tensor", where)


def _magnitude(values: Array) -> float:
    if values.dtype.kind != "f":
        return 0.0
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _same(found: Array, expected: Array, least_scale: float = 0) -> bool:
    if (found.squeeze().shape, found.dtype) != (expected.squeeze().shape, expected.dtype):
        return False
    found = found.reshape(expected.shape)
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    allowance = FLOAT_TOLERANCE * np.maximum(value_scales(expected), least_scale)
    return np.allclose(found, expected, 0, allowance, equal_nan=True)


def _fault(old: Model, effect: str, where: Location | None = None) -> MicrotwinError:
    return MicrotwinError(
        f"the rewrite {effect}, so nothing was written",
        where or Location(old.source),
        "Unless a plugin's kernel is random, this is a bug in microtwin",
    )
