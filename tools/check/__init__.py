"""Whether a model will run on a device, and whether it will fit."""

from microtwin.tools.check.checking import CheckReport, check_model
from microtwin.tools.check.survey import CheckSurvey, DeviceSurvey, check_devices, check_models

__all__ = [
    "CheckReport",
    "CheckSurvey",
    "DeviceSurvey",
    "check_devices",
    "check_model",
    "check_models",
]
