"""Whether a model will run on a device, and whether it will fit."""

from microtwin.tools.check.checking import CheckReport, check_model
from microtwin.tools.check.survey import CheckSurvey, check_models

__all__ = ["CheckReport", "CheckSurvey", "check_model", "check_models"]
