"""State that firmware keeps for a model, by copying an output to an input between runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from microtwin.interpreter import Interpreter, Operands, Step
from microtwin.schema import Array, Location, Tensor, UsageError, quantize
from microtwin.tools.common.encoding import carrier
from microtwin.tools.common.names import describe_ports, positions_called


@dataclass(frozen=True, slots=True)
class Feed:
    """The positions of an output, and of the input that takes it in the next run."""

    output: int
    input: int

    def __str__(self) -> str:
        return f"output_{self.output}=input_{self.input}"


Feeds = Iterable[str | Feed] | Mapping[str, str] | str
"""Feeds written as "output_3=input_1", or a dict from outputs to inputs."""
Values = dict[int, Array]
"""Tensors' values by their index."""
Visitor = Callable[[int, Array], None]
"""It is given a tensor's index and values, which it may change in place."""


class Feeder:
    """Runs an interpreter, and supplies the fed inputs itself. They start as the real value 0."""

    def __init__(self, interpreter: Interpreter, feeds: Feeds = ()) -> None:
        interpreter.prepare()
        self.interpreter = interpreter
        self.feeds = find_feeds(feeds, interpreter)
        inputs, outputs = interpreter.inputs, interpreter.outputs
        self._carriers = [carrier(outputs[feed.output], inputs[feed.input]) for feed in self.feeds]
        self._zeros = {feed.input: _real_zeros(inputs[feed.input]) for feed in self.feeds}
        self._state = dict(self._zeros)
        self.positions = [i for i in range(len(inputs)) if i not in self._state]
        self.inputs = [inputs[position] for position in self.positions]
        """The inputs that the caller supplies."""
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
        return [arrays[position] for position in range(len(arrays))]

    def run(self, given: Sequence[Array], visit: Visitor | None = None) -> list[Array]:
        """Run once. `visit` gets each input, and each tensor as it is written."""
        arguments = self.arguments(given)
        outputs = self._observe(arguments, visit) if visit else self.interpreter.run(*arguments)
        for feed, carry in zip(self.feeds, self._carriers, strict=True):
            shape = self._zeros[feed.input].shape
            self._state[feed.input] = carry(outputs[feed.output].reshape(shape))
        return outputs

    def trace(
        self, given: Sequence[Array], replacements: Values | None = None
    ) -> tuple[list[Array], Values]:
        """Return the outputs, and each tensor as it was written. Readers get its replacement."""
        written = {}

        def record(index: int, values: Array) -> None:
            written[index] = values.copy()
            if replacements and index in replacements:
                values[...] = replacements[index]

        return self.run(given, record), written

    def _observe(self, arguments: Sequence[Array], visit: Visitor) -> list[Array]:
        def observe(step: Step, io: Operands, execute: Callable[[], None]) -> None:
            try:
                execute()
            finally:  # An operator that ends the run early has written its outputs.
                for index, values in zip(step.node.operator.outputs, io.outputs, strict=True):
                    visit(index, values)

        inputs = [array.copy() for array in arguments]
        for tensor, values in zip(self.interpreter.inputs, inputs, strict=True):
            visit(tensor.index, values)
        return self.interpreter.observe(inputs, observe)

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


def _real_zeros(tensor: Tensor) -> Array:
    return quantize(np.zeros(tensor.shape), tensor)


def find_feeds(feeds: Feeds, interpreter: Interpreter) -> tuple[Feed, ...]:
    if isinstance(feeds, Mapping):
        feeds = [f"{source}={target}" for source, target in feeds.items()]
    feeds = [feeds] if isinstance(feeds, str) else feeds
    found = [_find_feed(feed, interpreter) for feed in feeds]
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
