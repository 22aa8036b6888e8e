"""Shrinking the arena with rewrites and a plan that unmodified TFLM honours."""

from microtwin.tools.optimize.optimizer import Optimized, optimize_model
from microtwin.tools.optimize.report import OptimizeReport

__all__ = ["OptimizeReport", "Optimized", "optimize_model"]
