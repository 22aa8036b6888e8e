"""The TFLM wheel and LiteRT's reference kernels, each in a process of its own."""

import atexit
import importlib.util
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

HAS_TFLM = importlib.util.find_spec("tflite_micro") is not None
HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None
needs_tflm = pytest.mark.skipif(not HAS_TFLM, reason="the TFLM wheel exists for Linux x86-64 only")

_TIMEOUT_SECONDS = 120


class PeerFailed(Exception):
    """The peer refused the model, failed at invoke or crashed."""


@dataclass
class Answer:
    outputs: list
    """For each run, the outputs."""
    traces: list
    """For each run, {index: values} of the tensors asked for."""
    head: int | None


@cache
def _server(peer):
    script = Path(__file__).with_name("peer_server.py")
    server = subprocess.Popen(
        [sys.executable, "-P", script, peer],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    atexit.register(server.communicate)
    return server


def _ask(peer, model, runs, tensors, seconds=_TIMEOUT_SECONDS):
    if not hasattr(os, "fork"):
        pytest.skip("a peer runs in a forked process, which needs POSIX")
    if peer != "tflm" and not HAS_LITERT and not os.environ.get("CI"):
        pytest.skip("LiteRT has no wheel for this system")
    server = _server(peer)
    pickle.dump((seconds, bytes(model), runs, list(tensors)), server.stdin)
    server.stdin.flush()
    status, result = pickle.load(server.stdout)
    if status:
        raise PeerFailed(f"{peer} ended with status {status}: {result[-1500:]}")
    return Answer(**result)


def run_tflm(model, runs=(), tensors=(), seconds=_TIMEOUT_SECONDS):
    """Invoke the wheel once for each list of inputs in `runs`, without a reset in between."""
    return _ask("tflm", model, runs, tensors, seconds)


def run_litert(model, runs=(), tensors=()):
    return _ask("litert", model, runs, tensors)


def run_xnnpack(model, runs=()):
    """LiteRT with its defaults, which delegate to XNNPACK."""
    return _ask("xnnpack", model, runs, ())
