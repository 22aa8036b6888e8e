"""The inputs of a job's runs, in batches, from files, arrays and a seed."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from microtwin.interpreter import match_inputs
from microtwin.schema import Array, Location, Model, Tensor, UsageError
from microtwin.tools.common.feeding import Feeder, Feeds
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.generation import draw_inputs
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.inputs.reading import Batch, Notify, batch_length, common_count, read_batches
from microtwin.tools.io.files import is_path

_BATCHES_AHEAD = 32


@dataclass(frozen=True, slots=True)
class Runs:
    """Given inputs, then `random` random ones. None stands for one if no input is given."""

    inputs: Iterable[Any]
    """Files, or for each run an array, or a list or dict of arrays, as for `Interpreter.run`.
    One array, or one dict, holds stacks, as for `run_batch`."""
    random: int | None = 0
    seed: int = 0
    options: InputOptions = DEFAULT_OPTIONS
    note: Notify | None = None
    warn: Notify = warnings.warn

    def batches(self, tensors: Sequence[Tensor], model: Model) -> Iterator[Batch]:
        given = False
        for batch in self._given(tensors, model):
            given = True
            yield batch
        count = int(not given) if self.random is None else self.random
        if not (given or count):
            raise UsageError("there are no inputs to run", Location(model.source))
        if self.random is None and count and tensors and self.note:
            self.note(f"no input was given, so it is random (seed {self.seed})")
        yield from _stacked(draw_inputs(tensors, count, self.seed), tensors)

    def each(self, tensors: Sequence[Tensor], model: Model) -> Iterator[list[Array]]:
        """Yield each run's arrays."""
        return (run for batch in self.batches(tensors, model) for run in batch.each_run())

    def start(
        self, model: Subject, feeds: Feeds, setup: Setup, **options: Any
    ) -> tuple[Feeder, Iterator[Batch]]:
        """Return the model, ready to run, and its inputs, whose number decides if `native` pays.

        The model's errors come before those of the inputs. An interpreter keeps its own settings.
        """
        expected = self.random or 1
        first = setup.interpreter(model, expected_runs=expected, **options)
        feeder = Feeder(first, feeds)
        batches = self.batches(feeder.inputs, first.model)
        if first is model:
            return feeder, batches
        ahead = list(islice(batches, _BATCHES_AHEAD))
        runs = sum(batch.runs for batch in ahead) if len(ahead) < _BATCHES_AHEAD else None
        if runs != expected and not first.is_compiled:
            second = setup.interpreter(first.graph.stored_model, expected_runs=runs, **options)
            feeder = Feeder(second, feeder.feeds)
        return feeder, chain(ahead, batches)

    def _given(self, tensors: Sequence[Tensor], model: Model) -> Iterator[Batch]:
        if isinstance(self.inputs, np.ndarray | Mapping):
            stacks = match_inputs([self.inputs], tensors, model.source, batched=True)
            count = common_count([len(stack) for stack in stacks], "inputs")
            yield from [Batch(count, stacks)] if count else []
            return
        items = [self.inputs] if is_path(self.inputs) else self.inputs
        for are_files, alike in groupby(items, is_path):
            if are_files:
                context = self.options, self.note, self.warn, model
                yield from read_batches(list(alike), tensors, *context)
            else:
                runs = (match_inputs([run], tensors, model.source) for run in alike)
                yield from _stacked(runs, tensors)


def _stacked(runs: Iterator[list[Array]], tensors: Sequence[Tensor]) -> Iterator[Batch]:
    """Yield the runs in batches. Each is copied at once, as a generator may refill one array."""
    copies = ([array.copy() for array in run] for run in runs)
    while some := list(islice(copies, batch_length(tensors))):
        yield Batch(len(some), [np.array(arrays) for arrays in zip(*some, strict=True)])


class Stacks:
    """A growing stack for each tensor, which takes no more memory than its values."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._parts = [(tensor, bytearray()) for tensor in tensors]

    def add(self, arrays: Sequence[Array]) -> None:
        """Append one run's values, or stacks of them."""
        for (tensor, data), array in zip(self._parts, arrays, strict=True):
            data += np.asarray(array, tensor.dtype).tobytes()

    def arrays(self, runs: int) -> tuple[Array, ...]:
        return tuple(np.ndarray((runs, *t.shape), t.dtype, data) for t, data in self._parts)
