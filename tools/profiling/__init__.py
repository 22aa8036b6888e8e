"""Where a model's time goes on this computer."""

from microtwin.tools.profiling.timing import OperatorTime, Profile, profile

__all__ = ["OperatorTime", "Profile", "profile"]
