"""Comparing two models, or one model under two settings, layer by layer."""

from microtwin.tools.diff.comparing import DiffReport, LayerDiff, diff_models
from microtwin.tools.diff.errors import ErrorFigures

__all__ = ["DiffReport", "ErrorFigures", "LayerDiff", "diff_models"]
