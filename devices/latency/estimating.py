"""How long one inference takes on a device, and how sure that is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

from microtwin.devices.build import Device
from microtwin.devices.latency.costs import UNMEASURED, Cost, compiled_costs, costed_as, model_costs
from microtwin.devices.latency.timing import CALIBRATE, Milliseconds, TimingModel, find_timing
from microtwin.devices.loading import DeviceSource, load_device
from microtwin.interpreter import Graph, Node
from microtwin.schema import Array, UsageError

_ROUGH_SHARE = 0.01
"""The least share of the total for which a kernel with a rough formula is listed."""
_NOTABLE_GUESS = 0.1
"""The share of guessed time above which the basis mentions it."""
_MOST_GUESSED = 0.5
"""The share of guessed cycles beyond which a formula in cycles gives no time."""


@dataclass(frozen=True, slots=True)
class OperatorLatency:
    """One operator's part of an inference. Its figures cover all of its `runs`."""

    subgraph: int
    index: int
    name: str
    library: str
    kernel: str
    """The operator, its types and the path through the library."""
    runs: float
    instructions: int | None
    multiply_adds: int
    flash_bytes: int
    """The weights that it reads past an ESP32's flash cache."""
    milliseconds: float | None
    share: float
    """Its part of the time, or else of the instructions or multiply-adds, from 0 to 1."""
    guess: str | None
    slow: str | None
    """Why it misses a faster kernel."""

    @property
    def place(self) -> str:
        """Its index, after that of its subgraph unless this is the main one."""
        return f"{self.subgraph}:{self.index}" if self.subgraph else str(self.index)


@dataclass(frozen=True, slots=True)
class Latency:
    """One inference after the first."""

    milliseconds: Milliseconds | None
    basis: str
    """What the time rests on, or why there is none."""
    calibrated: bool
    mhz: float | None
    flash_milliseconds: float
    """The part of the likely time that an ESP32 waits for weights."""
    instructions: int | None
    """The count, or None for a build whose instructions were not counted."""
    multiply_adds: int
    operators: tuple[OperatorLatency, ...]
    estimates: tuple[str, ...]
    """What is a guess, with its share of the total."""
    unbounded: str | None
    """Why the time may lie far above its range."""


def rounded_time(milliseconds: float) -> str:
    """Format a time with two significant digits."""
    return f"{float(f'{milliseconds:.2g}'):,.10g}"


def describe_time(time: Milliseconds) -> str:
    low, likely, high = map(rounded_time, astuple(time))
    return f"about {likely} ms (from {low} to {high})"


def check_positive(number: float | None, what: str) -> None:
    if number is not None and not (isinstance(number, int | float) and 0 < number < 1e9):
        raise UsageError(f"{what} is {number!r}, but must be a positive number")


def _counts_instructions(device: Device) -> bool:
    return device.compiled or costed_as(device).build.library.cycles is None


def relative_cost(graph: Graph, device: DeviceSource = None) -> float:
    """Return a run's instructions, or else its cycles, to compare models on one device."""
    return sum(cost.total for cost in model_costs(graph, load_device(device)))


def count_instructions(graph: Graph, device: DeviceSource = None) -> int | None:
    """Return one run's instructions, or None for a build whose instructions were not counted."""
    device = load_device(device)
    return round(relative_cost(graph, device)) if _counts_instructions(device) else None


def estimate_latency(
    graph: Graph,
    device: DeviceSource = None,
    mhz: float | None = None,
    inputs: Sequence[Array] | None = None,
    compiled: Sequence[tuple[Node, int]] | None = None,
) -> Latency:
    """Estimate one run. `mhz` replaces the clock, and `inputs` decide how often a WHILE loops.

    A compiled device needs `compiled`: the nodes of its layers, each with its instructions.
    """
    device = costed_as(load_device(device))
    check_positive(mhz, "the clock in MHz")
    mhz = mhz or (device.timing.mhz if device.timing else device.mhz)
    if compiled is None:
        costs = model_costs(graph, device, inputs)
    else:
        costs = compiled_costs(compiled, device)
    counted = _counts_instructions(device)
    found = _timing_for(costs, device, mhz)
    timing, time = found if isinstance(found, TimingModel) else None, None
    if timing:
        times = [astuple(timing.milliseconds(cost)) for cost in costs]
        time = Milliseconds(*(sum(each[part] for each in times) for part in range(3)))
        weights = [likely for _, likely, _ in times]
    else:
        weights = [c.total if counted else c.runs * c.node.multiply_adds for c in costs]
    total, by_kernel = sum(weights) or 1, defaultdict[str, float](float)
    for cost, weight in zip(costs, weights, strict=True):
        by_kernel[cost.kernel] += weight / total
    operators = tuple(
        OperatorLatency(
            subgraph=cost.node.subgraph,
            index=cost.node.operator.index,
            name=cost.node.name,
            library=cost.library,
            kernel=cost.kernel,
            runs=cost.runs,
            instructions=round(cost.total) if counted else None,
            multiply_adds=round(cost.runs * cost.node.multiply_adds),
            flash_bytes=round(cost.runs * cost.flash_bytes),
            milliseconds=weight if timing else None,
            share=weight / total,
            guess=_guess_of(cost, timing, counted, by_kernel[cost.kernel]),
            slow=cost.slow,
        )
        for cost, weight in zip(costs, weights, strict=True)
    )
    boundless = {UNMEASURED, *(cost.doubt for cost in costs if cost.doubt)}
    return Latency(
        milliseconds=time,
        basis=_basis(found, operators) if isinstance(found, TimingModel) else found,
        calibrated=device.timing is not None,
        mhz=mhz,
        flash_milliseconds=sum(map(timing.flash_milliseconds, costs)) if timing else 0,
        instructions=sum(op.instructions or 0 for op in operators) if counted else None,
        multiply_adds=sum(operator.multiply_adds for operator in operators),
        operators=operators,
        estimates=(*_overall_guesses(device, timing), *_guesses(operators)),
        unbounded=next((op.guess for op in operators if op.guess in boundless), None),
    )


def _basis(timing: TimingModel, operators: Sequence[OperatorLatency]) -> str:
    """Say what the time rests on, so that no report can pass a guess off as measured."""
    if timing.guess:
        return f"a guess, as {timing.guess}; it borrows {timing.basis}"
    share = sum(operator.share for operator in operators if operator.guess)
    return timing.basis + f"; {share:.0%} of the time is a guess" * (share > _NOTABLE_GUESS)


def _guess_of(cost: Cost, timing: TimingModel | None, counted: bool, share: float) -> str | None:
    if not (timing or counted):  # Multiply-adds are all that is given, and they need no formula.
        return cost.doubt or (cost.guess if cost.guess == UNMEASURED else None)
    guess = timing.guess_of(cost) if timing else cost.guess
    return cost.doubt or guess or (cost.rough if share >= _ROUGH_SHARE else None)


def _timing_for(costs: Sequence[Cost], device: Device, mhz: float | None) -> TimingModel | str:
    timing = find_timing(device, mhz)
    if isinstance(timing, TimingModel) and not (device.timing or _counts_instructions(device)):
        times = {cost: timing.milliseconds(cost).likely for cost in costs}
        if sum(times[cost] for cost in costs if cost.guess) > _MOST_GUESSED * sum(times.values()):
            return f"most of its work is in layers that no published time covers. {CALIBRATE}"
    return timing


def _overall_guesses(device: Device, timing: TimingModel | None) -> Iterator[str]:
    if timing and timing.guess:
        yield f"the time (100% of the total): {timing.guess}"
    if _counts_instructions(device) and not (device.timing or device.compiled):
        if device.core in (None, "cortex-m3"):
            yield "the instructions (100% of the total): they were counted on another core"
        if not device.build.promises_fit:
            yield "the instructions (100% of the total): they were counted for another build"


def _guesses(operators: Sequence[OperatorLatency]) -> Iterator[str]:
    groups = defaultdict(list)
    for operator in sorted(operators, key=lambda operator: -operator.share):
        if operator.guess:
            groups[operator.guess].append(operator)
    for reason, group in groups.items():
        kernels = list(dict.fromkeys(operator.kernel for operator in group))
        named = "; ".join(kernels[:3]) + (f" and {len(kernels) - 3} more" if kernels[3:] else "")
        yield f"{named} ({sum(op.share for op in group):.1%} of the total): {reason}"
