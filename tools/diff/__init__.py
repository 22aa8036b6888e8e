"""Comparing two models, or one model under two settings, layer by layer."""

from microtwin.tools.diff.comparing import diff_models
from microtwin.tools.diff.report import DiffReport, ErrorFigures, LayerDiff

__all__ = ["DiffReport", "ErrorFigures", "LayerDiff", "diff_models"]
