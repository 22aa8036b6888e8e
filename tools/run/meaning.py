"""What a model's outputs stand for: the scores of classes, or a detector's boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.interpreter.core.primitives import DetectionPostProcess
from microtwin.schema import Array, InputError, Tensor, UsageError
from microtwin.tools.inputs.labels import Labels, class_names, foreground_names
from microtwin.tools.inputs.scores import class_count, class_scores, default_threshold, origin

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Classifier:
    position: int
    tensor: Tensor
    names: list[str]
    top: int
    threshold: float
    """The value at which a single score parts its two classes."""

    def rank(self, stacks: Sequence[Array]) -> list[list[Row]]:
        """Return the best classes of each run."""
        scores = class_scores(stacks[self.position], self.tensor, self.threshold)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.top]
        runs = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        return [
            [{"class": i, "label": self.names[i], "score": s} for i, s in zip(*run, strict=True)]
            for run in runs
        ]


@dataclass(frozen=True, slots=True)
class Detector:
    positions: list[int]
    """Of the boxes, the classes, the scores and the count."""
    kernel: DetectionPostProcess
    names: list[str] | None

    def boxes(self, real_outputs: Sequence[Array]) -> list[Row]:
        corners, classes, scores, count = (real_outputs[i].reshape(-1) for i in self.positions)
        per_box = 1 if self.kernel.by_class else self.kernel.slots_per_box
        filled = range(min(round(count.item()) * per_box, len(scores)))
        return [
            {
                "class": (number := min(round(classes[slot].item()), self.kernel.classes - 1)),
                "label": self.names[number] if self.names else None,
                "score": float(scores[slot]),
                "box": corners[4 * slot : 4 * slot + 4].tolist(),
            }
            for slot in filled
            if slot % per_box < self.kernel.classes
        ]


def find_meaning(
    interpreter: Interpreter, labels: Labels | None, top: int, threshold: float | None
) -> Classifier | Detector | None:
    """Without a detector, the names belong to the first output that has as many classes."""
    outputs, graph = interpreter.outputs, interpreter.graph
    origins = [origin(graph.model, tensor)[1] for tensor in outputs]
    for node in graph.nodes[graph.entry]:
        written = node.operator.outputs
        if isinstance(node.primitive, DetectionPostProcess) and set(written) <= set(origins):
            names = None if labels is None else foreground_names(labels, node.primitive.classes)
            return Detector([origins.index(index) for index in written], node.primitive, names)
    if labels is None:
        return None
    faults = []
    for position, tensor in enumerate(outputs):
        if classes := class_count(tensor):
            try:
                names = class_names(labels, classes)
            except InputError as fault:
                faults.append(fault)
                continue
            if threshold is None and tensor.size == 1:
                threshold = default_threshold(interpreter.model, tensor)
            return Classifier(position, tensor, names, top, threshold or 0)
    found = ", ".join(tensor.describe() for tensor in outputs)
    raise faults[0] if faults else UsageError(f"--labels needs a vector of scores, not {found}")
