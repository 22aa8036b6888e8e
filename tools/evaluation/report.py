"""What an evaluation found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from microtwin.schema import Array
from microtwin.tools.common.on_device import OnDevice
from microtwin.tools.common.records import Report, as_fields
from microtwin.tools.evaluation.metrics import Requirement
from microtwin.tools.evaluation.task import TaskKind


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a second model did on the same samples."""

    agreement: float | None
    """The share of samples on which both models choose the same class, if they choose any."""
    accuracy: float | None
    largest_difference: float
    """The largest difference between the two models' real scores. NaN for detectors."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    on_device: OnDevice = field(default_factory=OnDevice)


@dataclass(frozen=True, slots=True)
class Evaluation(Report):
    """A model's results on a dataset. For masks, classes are counted by the pixel."""

    samples: int
    """The number of samples that were run."""
    correct: int | None
    accuracy: float | None
    confusion: Array | None
    """Counts by [true class, predicted class]. None without true classes, or for over 1,024."""
    predicted: Array
    """How often each class was chosen."""
    class_names: tuple[str, ...]
    against: Comparison | None
    clipped: int
    """Input values that quantising had to clip."""
    unreadable: tuple[str, ...]
    notes: tuple[str, ...]
    """How the files were read."""
    task: TaskKind = "classes"
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The values, by the names that were asked for."""
    by_class: Mapping[str, Array] = field(default_factory=dict)
    """Each class's precision, recall, f1 and iou, or a detector's own metrics."""
    requirements: tuple[Requirement, ...] = ()
    warnings: tuple[str, ...] = ()
    on_device: OnDevice = field(default_factory=OnDevice)
    confusion_cells: Array | None = None
    """The confusion matrix's filled cells, as rows of true class, predicted class and count."""

    @property
    def passed(self) -> bool:
        """Whether every requirement is met."""
        return all(requirement.is_met for requirement in self.requirements)

    def _shown(self) -> dict[str, Any]:
        return as_fields(self) | {"passed": self.passed}
