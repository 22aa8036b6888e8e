"""For each reader: sound files to start from, and what must give a result or a MicrotwinError."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fuzz.mutations import damaged_bytes, damaged_model
from microtwin.interpreter import Interpreter, MicrotwinError
from microtwin.schema import load_model
from support.builder import random_values
from support.generated import all_cases
from support.shared import ROOT


@dataclass
class Reader:
    seeds: Callable
    read: Callable
    damage: Callable = damaged_bytes

    def accepts(self, data):
        with suppress(MicrotwinError):
            self.read(data)
            return True
        return False


def model_seeds():
    examples = [path.read_bytes() for path in sorted(ROOT.glob("examples/digits/*.tflite"))]
    return examples * 20 + [case.build()[0] for case in all_cases() if case.seed == 0]


def run_model(data):
    model = load_model(data)
    rng = np.random.default_rng(0)
    fallback = Interpreter(model, target="fallback", allocator="dynamic", inplace=True)
    fallback.prepare()
    inputs = [random_values(rng, tensor.shape, tensor.type) for tensor in fallback.inputs]
    for interpreter in (fallback, Interpreter(model, target="native")):
        with suppress(MicrotwinError):
            interpreter.run(*inputs)


READERS = {"model": Reader(model_seeds, run_model, damaged_model)}
