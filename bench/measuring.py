"""Timing rivals fairly on a machine whose speed drifts."""

import time
from statistics import median


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def interleaved(calls, rounds=9, turn_seconds=0.01):
    """The median seconds of each of {name: call}, which take turns after one warm-up."""
    repeats = {name: max(int(turn_seconds / seconds(call)), 1) for name, call in calls.items()}
    turns = [{name: seconds(calls[name], repeats[name]) for name in calls} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in calls}
