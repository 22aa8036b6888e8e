"""Whether a model will run on a device, and whether it will fit."""

from microtwin.tools.check.checking import CheckReport, check_model

__all__ = ["CheckReport", "check_model"]
