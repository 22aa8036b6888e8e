"""State that firmware keeps for a model, by copying an output to an input between runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.primitives import every_value
from microtwin.schema import Array, Location, Tensor, UsageError, is_per_channel, is_quantized
from microtwin.tools.common.names import describe_ports, positions_called
from microtwin.tools.common.running import convert, run_watched, same_encoding


@dataclass(frozen=True, slots=True)
class Feed:
    """The positions of an output, and of the input that takes it in the next run."""

    output: int
    input: int

    def __str__(self) -> str:
        return f"output_{self.output}=input_{self.input}"


Feeds = Iterable[str | Feed] | Mapping[str, str] | str
"""Feeds written as "output_3=input_1", or a dict from outputs to inputs."""


def carrier(source: Tensor, target: Tensor) -> Callable[[Array], Array]:
    """Return the function that copies or requantises one tensor's values into another's.

    Integers without a scale are meant for a tensor of their own type, whatever its scale.
    """
    plain = not (is_quantized(source) and is_quantized(target))
    if same_encoding(source, target) or (plain and source.dtype == target.dtype):
        return lambda values: values
    if source.dtype.itemsize == 1 and not by_channel(source, target):
        codes = every_value(source.dtype)
        table = convert(codes, source, replace(target, shape=codes.shape))
        return lambda values: table[values.view(np.uint8)]
    return lambda values: convert(values, source, replace(target, shape=values.shape))


def by_channel(*tensors: Tensor) -> bool:
    return any(is_per_channel(tensor) for tensor in tensors)


def real_zeros(tensor: Tensor) -> Array:
    return convert(np.zeros(tensor.shape), Tensor(0, "", tensor.shape, "float64"), tensor)


class Feeder:
    """Runs an interpreter, and supplies the fed inputs itself. They start as the real value 0."""

    def __init__(self, interpreter: Interpreter, feeds: Feeds = ()) -> None:
        interpreter.prepare()
        self.interpreter = interpreter
        self.feeds = find_feeds(feeds, interpreter)
        inputs, outputs = interpreter.inputs, interpreter.outputs
        self._carriers = [carrier(outputs[feed.output], inputs[feed.input]) for feed in self.feeds]
        self._zeros = {feed.input: real_zeros(inputs[feed.input]) for feed in self.feeds}
        self._state = dict(self._zeros)
        self._count = len(inputs)
        self.positions = [
            position for position in range(self._count) if position not in self._state
        ]
        self.inputs = [inputs[position] for position in self.positions]
        """Those that the caller supplies."""
        if self.feeds:  # In a .npz, they are still numbered as the model numbers them.
            self.inputs = [
                replace(tensor, signature_name=tensor.signature_name or f"input_{position}")
                for position, tensor in zip(self.positions, self.inputs, strict=True)
            ]

    @property
    def is_stateful(self) -> bool:
        return bool(self.feeds) or self.interpreter.is_stateful

    def reset(self) -> None:
        self.interpreter.reset()
        self._state = dict(self._zeros)

    def arguments(self, given: Sequence[Array]) -> list[Array]:
        """Return all the inputs of the next run."""
        arrays = self._state | dict(zip(self.positions, given, strict=True))
        return [arrays[position] for position in range(self._count)]

    def carry(self, outputs: Sequence[Array]) -> None:
        for feed, carry in zip(self.feeds, self._carriers, strict=True):
            shape = self._zeros[feed.input].shape
            self._state[feed.input] = carry(outputs[feed.output].reshape(shape))

    def run(self, given: Sequence[Array]) -> list[Array]:
        return self.run_on(self.arguments(given), watch=False)[0]

    def run_on(
        self, arguments: Sequence[Array], *, watch: bool
    ) -> tuple[list[Array], dict[int, Array]]:
        """Return the outputs and, with `watch`, what each operator wrote, as from `run_watched`."""
        if watch:
            outputs, written = run_watched(self.interpreter, arguments)
        else:
            outputs, written = self.interpreter.run(*arguments), {}
        self.carry(outputs)
        return outputs, written

    def run_batch(
        self, stacks: Sequence[Array], count: int, workers: int | None = None
    ) -> list[Array]:
        """Run `count` samples in order. A model whose inputs are all fed has no stack to count."""
        if stacks and not self.feeds:
            return self.interpreter.run_batch(*stacks, workers=workers)
        results = [np.empty((count, *t.shape), t.dtype) for t in self.interpreter.outputs]
        for run in range(count):
            outputs = self.run([stack[run, ...] for stack in stacks])
            for result, output in zip(results, outputs, strict=True):
                result[run] = output
        return results


def find_feeds(feeds: Feeds, interpreter: Interpreter) -> tuple[Feed, ...]:
    if isinstance(feeds, Mapping):
        feeds = [f"{source}={target}" for source, target in feeds.items()]
    found = [
        _find_feed(feed, interpreter) for feed in ([feeds] if isinstance(feeds, str) else feeds)
    ]
    targets = [feed.input for feed in found]
    if twice := {target for target in targets if targets.count(target) > 1}:
        raise UsageError(f"input_{min(twice)} is fed twice", Location(interpreter.model.source))
    return tuple(sorted(found, key=lambda feed: feed.input))


def _find_feed(feed: str | Feed, interpreter: Interpreter) -> Feed:
    """Resolve a feed. Keras calls its first input "input_1", so the sizes may have to decide."""
    inputs, outputs = interpreter.inputs, interpreter.outputs
    text = f"{feed.output}={feed.input}" if isinstance(feed, Feed) else str(feed)
    source, _, target = (part.strip() for part in text.partition("="))
    sides = positions_called(source, "output", outputs), positions_called(target, "input", inputs)
    fitting = [Feed(o, i) for o, i in product(*sides) if outputs[o].size == inputs[i].size]
    if len(fitting) == 1:
        return fitting[0]
    where = Location(interpreter.model.source)
    if fitting:
        choices = " or ".join(f"{choice.output}={choice.input}" for choice in fitting)
        message = f"the feed {text!r} is ambiguous: it has a name that is also another's position"
        raise UsageError(message, where, f"Give bare positions: {choices}")
    fault = "joins tensors of different sizes" if all(sides) else "is not OUTPUT=INPUT"
    ports = f"{describe_ports('output', outputs)}; and takes {describe_ports('input', inputs)}"
    raise UsageError(f"the feed {str(feed)!r} {fault}: the model gives {ports}", where)


def likely_feeds(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Feed]:
    """Return a guess at the feeds: inputs that match exactly one output in size and type."""

    def alike(tensor: Tensor, others: Sequence[Tensor]) -> list[int]:
        return [i for i, t in enumerate(others) if (t.size, t.type) == (tensor.size, tensor.type)]

    found = [
        Feed(sources[0], position)
        for position, tensor in enumerate(inputs)
        if len(sources := alike(tensor, outputs)) == 1 == len(alike(tensor, inputs))
    ]
    return found if len(found) < min(len(inputs), len(outputs)) else []
