"""Holding a model's time against a budget."""

from collections.abc import Iterator

from microtwin.devices.latency import Latency, check_positive, describe_time
from microtwin.interpreter import Cause, Finding, Verdict
from microtwin.schema import Location


def time_findings(latency: Latency, max_ms: float, where: Location) -> Iterator[Finding]:
    """A budget that cannot be judged does not pass."""
    check_positive(max_ms, "the time budget in milliseconds")
    time, fix = latency.milliseconds, "microtwin latency shows the costliest layers"
    if time is None:
        reason, _, fix = latency.basis.partition(". ")
        message = f"no time can be promised: {reason}"
        yield Finding(Verdict.TFLM_REFUSES, Cause.TIME, where, message, fix)
    elif time.high > max_ms:
        doubt = None if time.low > max_ms else "the range straddles the budget"
        message = f"a run takes {describe_time(time)}, against a budget of {max_ms:g} ms"
        yield Finding(Verdict.TFLM_REFUSES, Cause.TIME, where, message, fix, doubt)
    elif latency.unbounded:
        message = f"a run may take longer than the budget of {max_ms:g} ms"
        yield Finding(Verdict.TFLM_REFUSES, Cause.TIME, where, message, fix, latency.unbounded)
