"""How long a model takes on a device, and what would make it faster."""

from microtwin.tools.latency.predicting import LatencyReport, predict_latency

__all__ = ["LatencyReport", "predict_latency"]
