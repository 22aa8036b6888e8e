"""Running a model on files or random inputs."""

from microtwin.tools.run.results import Run
from microtwin.tools.run.running import RunReport, run_model

__all__ = ["Run", "RunReport", "run_model"]
