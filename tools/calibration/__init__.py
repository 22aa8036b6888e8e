"""A profile of any chip, from the log of the probe that `export --probe` writes."""

from microtwin.tools.calibration.calibrating import Calibration, calibrate

__all__ = ["Calibration", "calibrate"]
