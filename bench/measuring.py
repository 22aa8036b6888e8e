"""Timing rivals fairly on a machine whose speed drifts."""

import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


class Times(NamedTuple):
    best: float
    median: float

    def speed_up_over(self, peer):
        """By whichever of the two flatters less."""
        return min(peer.best / self.best, peer.median / self.median)


def call_times(calls, arguments, rounds, turn_seconds=0.002):
    """The Times of single calls of each of {name: call}, which take short turns.

    The arguments come in rotation, so that the processor cannot learn one input's branches.
    """
    found, clock = {name: [] for name in calls}, time.perf_counter
    for _ in range(rounds):
        for name, call in calls.items():
            times, end = found[name], clock() + turn_seconds
            while clock() < end or len(times) % 2:
                argument = arguments[len(times) % len(arguments)]
                start = clock()
                call(argument)
                times.append(clock() - start)
    return {name: Times(min(times), median(times)) for name, times in found.items()}


def interleaved(calls, rounds=9, turn_seconds=0.01):
    """The median seconds of each of {name: call}, which take turns after one warm-up."""
    repeats = {name: max(int(turn_seconds / seconds(call)), 1) for name, call in calls.items()}
    turns = [{name: seconds(calls[name], repeats[name]) for name in calls} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in calls}


def peak_mebibytes(*arguments):
    """Of a microtwin command in a process of its own, on Linux. Its output is dropped."""
    script = "import sys; from microtwin.tools.cli import main; assert not main(sys.argv[1:])\n"
    script += "print(open('/proc/self/status').read(), file=sys.stderr)"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return int(done.stderr.split(b"VmHWM:")[1].split()[0]) / 1024
