"""Where a model's time goes on this computer, in all and by operator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from microtwin.interpreter import Interpreter, Operands, Step, match_inputs
from microtwin.schema import Array, UsageError, names_wrong_arguments
from microtwin.tools.common.records import Report

__all__ = ["OperatorTime", "Profile", "profile"]


@dataclass(frozen=True, slots=True)
class OperatorTime:
    """One operator's share of a run on this computer."""

    index: int
    name: str
    variant: str
    multiply_adds: int
    microseconds: float
    """Its time, with any subgraph that it calls, and Python's cost of calling it alone."""


@dataclass(frozen=True, slots=True)
class Profile(Report):
    """A model's time on this computer, in all and by operator."""

    runs: int
    microseconds: float
    """The time of a whole run. Native operators then share one call, so it can beat their sum."""
    operators: tuple[OperatorTime, ...]


@names_wrong_arguments
def profile(interpreter: Interpreter, inputs: Sequence[Array], runs: int = 20) -> Profile:
    """Return the median time of a run and of each operator. The interpreter is left reset."""
    if runs < 1:
        raise UsageError(f"runs is {runs}, but must be at least 1")
    arrays = match_inputs(inputs, interpreter.inputs, interpreter.model.source)
    times: dict[Step | None, list[float]] = defaultdict(list)

    def timed(step: Step | None, execute: Callable[[], object]) -> None:
        start = perf_counter()
        execute()
        times[step].append((perf_counter() - start) * 1e6)

    def observer(step: Step, io: Operands, execute: Callable[[], None]) -> None:
        timed(step, execute)

    for count in (1, runs):  # The first round only warms up.
        times.clear()
        for _ in range(count):
            timed(None, lambda: interpreter.run(*arrays))
        for _ in range(count):
            interpreter.observe(arrays, observer)
    interpreter.reset()
    operators = tuple(
        OperatorTime(node.operator.index, node.name, step.target, node.multiply_adds, median(found))
        for step, found in times.items()
        if step and (node := step.node)
    )
    return Profile(runs, median(times[None]), operators)
