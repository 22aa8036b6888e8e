"""Seeded one-operator models, each checked under every configuration.

A generator `def name(b, kind)` builds a model with the Builder `b`. What it is compared with
follows from our own findings, which are thereby tested too:

- none: the TFLM wheel's outputs and arena head, and the answers recorded from it;
- TFLM refuses: the wheel must indeed fail. The generator may return a formula, a function from the
  inputs to the list of outputs; otherwise LiteRT's reference kernels answer;
- TFLM misbehaves: the formula or LiteRT; or the wheel again, if the generator returns AS_TFLM
  for a quirk that we report and reproduce.

MICROTWIN_SEEDS=N runs N seeds of each kind. `make record` writes the recorded answers.
"""

import hashlib
import json
import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, Verdict
from support.builder import Builder
from support.compare import CONFIGURATIONS, FLOAT_TOLERANCE, assert_all_equal
from support.peers import HAS_TFLM, PeerFailed, run_litert, run_tflm

AS_TFLM = object()

_RECORDED_SEEDS = 2
_RECORDED_FLOATS = 8


def typed(operators, types):
    """Every (operator, type) of two space-separated lists, as kinds."""
    return [(operator, type) for operator in operators.split() for type in types.split()]


@dataclass
class Case:
    generator: object
    kind: object
    seed: int
    runs: int

    @property
    def id(self):
        kind = "-".join(map(str, self.kind)) if isinstance(self.kind, tuple) else self.kind
        return f"{self.generator.__name__}-{kind}-{self.seed}".replace(" ", "_")

    def build(self):
        """The model's bytes, the inputs of each run, and the formula if there is one."""
        builder = Builder(zlib.crc32(self.id.encode()))
        formula = self.generator(builder, self.kind)
        return builder.build(), [builder.sample() for _ in range(self.runs)], formula


class Family:
    """The test table of one module: `family = Family(__file__)`, then `test = family.test()`."""

    def __init__(self, module_file):
        self.cases = []
        module = Path(module_file)
        self._file = module.parent / "recorded" / f"{module.stem.removeprefix('test_')}.json"

    def generator(self, *kinds, seeds=6, runs=2):
        def add(generator):
            for kind in kinds:
                for seed in range(int(os.environ.get("MICROTWIN_SEEDS", seeds))):
                    self.cases.append(Case(generator, kind, seed, runs))
            return generator

        return add

    def test(self):
        @pytest.mark.parametrize("case", self.cases, ids=lambda case: case.id)
        def test_generated(case):
            self.check(case)

        return test_generated

    def check(self, case):
        model, runs, formula = case.build()
        reference = Interpreter(model, target="fallback")
        verdicts = {finding.verdict for finding in reference.findings}
        ours = [reference.run(*inputs) for inputs in runs]
        if formula is AS_TFLM:
            assert verdicts == {Verdict.TFLM_MISBEHAVES}
        if verdicts and formula is not AS_TFLM:
            if HAS_TFLM and Verdict.TFLM_REFUSES in verdicts:
                with pytest.raises(PeerFailed):
                    run_tflm(model, runs)
            expected = [formula(*x) for x in runs] if formula else run_litert(model, runs).outputs
        elif any(tensor.type == "uint16" for tensor in reference.outputs):
            expected = [formula(*x) for x in runs]  # The wheel cannot pass these to Python.
        else:
            answer = run_tflm(model, runs) if HAS_TFLM else None
            if answer:
                assert reference.arena_bytes == answer.head, "the arena's head"
            expected = answer.outputs if answer else ours
            if case.seed < _RECORDED_SEEDS:
                self._check_recorded(case, answer, ours[-1], reference.arena_bytes)
        for configuration in CONFIGURATIONS:
            interpreter = Interpreter(model, **configuration)
            for run, inputs in enumerate(runs):
                assert_all_equal(
                    interpreter.run(*inputs), expected[run], f"{configuration}, run {run}"
                )

    @cached_property
    def _recorded(self):
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def _check_recorded(self, case, answer, outputs, head):
        if os.environ.get("MICROTWIN_RECORD"):
            self._recorded[case.id] = [answer.head, *map(_summary, answer.outputs[-1])]
            current = {known.id for known in self.cases}
            rows = (
                f"{json.dumps(k)}: {json.dumps(v)}"
                for k, v in sorted(self._recorded.items())
                if k in current
            )
            self._file.parent.mkdir(exist_ok=True)
            self._file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        assert case.id in self._recorded, "no recorded answer: run `make record`"
        recorded_head, *summaries = self._recorded[case.id]
        assert head == recorded_head, "the recorded head"
        for output, summary in zip(outputs, summaries, strict=True):
            if isinstance(summary, str):
                assert _summary(output) == summary, "the recorded answer"
            else:
                found, wanted = np.array(_summary(output), float), np.array(summary, float)
                np.testing.assert_allclose(found, wanted, 0, FLOAT_TOLERANCE * wanted[0])


def _summary(values):
    """A digest of integers; of floats, the largest magnitude and an even sample."""
    if values.dtype.kind != "f":
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]
    flat = values.reshape(-1)
    largest = np.abs(flat[np.isfinite(flat)]).max(initial=0)
    return [f"{value:.7g}" for value in (largest, *flat[:: -(-flat.size // _RECORDED_FLOATS) or 1])]
