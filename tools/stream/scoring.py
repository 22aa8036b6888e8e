"""Which of a model's numbers are the scores, and what they are called."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.schema import Array, Location, UsageError
from microtwin.tools.common.feeding import Feeder
from microtwin.tools.common.names import describe_ports, positions_called
from microtwin.tools.inputs.labels import Classes, Labels, class_names, foreground_names
from microtwin.tools.inputs.scores import class_count, default_threshold, real_rows

RECONSTRUCTION = "reconstruction"


@dataclass(frozen=True, slots=True)
class Scoring:
    output: int
    reconstructs: bool
    """Whether the one score is the mean squared error between the input and the output."""
    names: tuple[str, ...]
    columns: tuple[int, ...]
    """The numbers of the watched classes."""
    is_chosen: bool
    """Whether the user said which classes to watch, or there is only one."""

    @property
    def watched(self) -> tuple[str, ...]:
        return tuple(self.names[column] for column in self.columns)

    def describe(self) -> str:
        return "the reconstruction error" if self.reconstructs else f"output_{self.output}"

    def usual_threshold(self, model: Feeder) -> float:
        """Return 0.5, unless the score is an error or a single logit, which need the user's."""
        if self.reconstructs:
            raise UsageError("an error has no usual size", fix="Give its limit as --threshold")
        tensor = model.interpreter.outputs[self.output]
        return default_threshold(model.interpreter.model, tensor) if tensor.size == 1 else 0.5

    def scores(self, model: Feeder, windows: Array, outputs: Sequence[Array]) -> Array:
        real = real_rows(outputs[self.output], model.interpreter.outputs[self.output])
        if self.reconstructs:
            errors = np.square(real - real_rows(windows, model.inputs[0]))
            return np.asarray(errors.mean(axis=1, keepdims=True))
        return real[:, list(self.columns)]


def choose_scoring(
    model: Feeder, score: str | None, labels: Labels | None, watch: Sequence[str], name: str | None
) -> Scoring:
    """Return the scores to watch. `name` is for a single one that the user does not name."""
    output, reconstructs = _choose_output(model, score), score == RECONSTRUCTION
    count = 1 if reconstructs else model.interpreter.outputs[output].size
    if labels is not None:
        names = (class_names if count > 1 else foreground_names)(labels, count)
    elif count == 1:
        names = [*watch, name or (RECONSTRUCTION if reconstructs else "score")][:1]
    else:
        names = [str(column) for column in range(count)]
    columns = dict.fromkeys(Classes(count, names).find(wanted) for wanted in watch)
    if None in columns:
        listed = ", ".join(names[:20]) + (", ..." if names[20:] else "")
        fix = "Name the classes with --labels, or give their numbers"
        raise UsageError(f"invalid --watch {','.join(watch)}: the classes are {listed}", fix=fix)
    watched = tuple(column or 0 for column in columns or range(count))
    return Scoring(output, reconstructs, tuple(names), watched, bool(watch) or count == 1)


def _choose_output(model: Feeder, score: str | None) -> int:
    outputs, fed = model.interpreter.outputs, {feed.output for feed in model.feeds}
    where = Location(model.interpreter.model.source)
    if score in (None, RECONSTRUCTION):
        free = [i for i in range(len(outputs)) if i not in fed] or range(len(outputs))
        size = model.inputs[0].size
        found = [i for i in free if (outputs[i].size == size if score else class_count(outputs[i]))]
        fault = f"has {len(found)} outputs that may be {'its input again' if score else 'scores'}"
    else:
        found = positions_called(str(score), "output", outputs)
        fault = f"has {'several outputs' if found else 'no output'} called {score!r}"
    if len(found) != 1:
        fix = f"Give --score an output's position, or {RECONSTRUCTION} for an autoencoder"
        raise UsageError(f"{fault}: it gives {describe_ports('output', outputs)}", where, fix)
    return found[0]
