"""Running a whole dataset with the device's arithmetic."""

from microtwin.tools.evaluation.evaluating import evaluate
from microtwin.tools.evaluation.tally import Comparison, Evaluation

__all__ = ["Comparison", "Evaluation", "evaluate"]
