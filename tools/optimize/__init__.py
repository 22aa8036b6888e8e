"""Shrinking the arena with a plan that unmodified TFLM honours, and auditing such plans."""

from microtwin.tools.optimize.optimizer import Optimized, OptimizeReport, optimize_model

__all__ = ["OptimizeReport", "Optimized", "optimize_model"]
