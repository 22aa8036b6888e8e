"""How long a model takes on a device: its layers' costs, then the step from cost to time."""

from microtwin.devices.latency.calibration import Runs, fit_timing, misfit
from microtwin.devices.latency.costs import is_float, layer_cost, measured_core
from microtwin.devices.latency.estimating import (
    Latency,
    OperatorLatency,
    check_positive,
    count_instructions,
    describe_time,
    estimate_latency,
    relative_cost,
    rounded_time,
)
from microtwin.devices.latency.timing import Milliseconds
