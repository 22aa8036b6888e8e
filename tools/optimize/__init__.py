"""Shrinking the arena with rewrites and a plan that unmodified TFLM honours."""

from microtwin.tools.optimize.optimizer import Optimized, OptimizeReport, optimize_model

__all__ = ["OptimizeReport", "Optimized", "optimize_model"]
