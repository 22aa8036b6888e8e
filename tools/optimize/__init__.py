"""Shrinking the arena with rewrites and a plan that unmodified TFLM honours."""

from microtwin.tools.optimize.optimizer import optimize_model
from microtwin.tools.optimize.report import Optimized, OptimizeReport

__all__ = ["OptimizeReport", "Optimized", "optimize_model"]
