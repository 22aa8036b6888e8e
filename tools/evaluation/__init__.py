"""Running a whole dataset with the device's arithmetic."""

from microtwin.tools.evaluation.evaluating import evaluate
from microtwin.tools.evaluation.metrics import Requirement
from microtwin.tools.evaluation.report import Comparison, Evaluation

__all__ = ["Comparison", "Evaluation", "Requirement", "evaluate"]
