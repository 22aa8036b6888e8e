"""What a model is made of."""

from microtwin.tools.common.tensors import TensorSummary
from microtwin.tools.inspection.summary import Inspection, OperatorSummary, inspect_model

__all__ = ["Inspection", "OperatorSummary", "TensorSummary", "inspect_model"]
