"""Seeded one-operator models, each checked under every configuration.

A generator `def name(b, kind)` builds a model with the Builder `b`. What it is compared with
follows from our own findings, which are thereby tested too:

- none, or only quirks that we reproduce: the TFLM wheel's outputs and arena head, and the answers
  recorded from it. The generator returns AS_TFLM to insist on such a quirk's finding;
- TFLM refuses: the wheel must indeed fail. The generator may return a formula, a function from the
  inputs to the list of outputs; otherwise LiteRT's reference kernels answer;
- TFLM misbehaves: the formula or LiteRT.

Without the wheel, the cases that have a recorded answer use it, and the others skip.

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
from microtwin.interpreter.ops.common.quirks import WITHOUT_ASSERTIONS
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
    recorded: bool = False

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
                    recorded = seed < min(seeds, _RECORDED_SEEDS)
                    self.cases.append(Case(generator, kind, seed, runs, recorded))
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
        verdicts = {finding.verdict for finding in reference.findings if not _wheel_agrees(finding)}
        if formula is AS_TFLM:
            assert reference.findings and not verdicts
        if verdicts:
            if HAS_TFLM and Verdict.TFLM_REFUSES in verdicts:
                with pytest.raises(PeerFailed):
                    run_tflm(model, runs)
            expected = [formula(*x) for x in runs] if formula else run_litert(model, runs).outputs
        elif any(tensor.type == "uint16" for tensor in reference.outputs):
            expected = [formula(*x) for x in runs]  # The wheel cannot pass these to Python.
        elif HAS_TFLM:
            answer = run_tflm(model, runs)
            assert reference.arena_bytes == answer.head, "the arena's head"
            expected = answer.outputs
            if case.recorded:
                self._record(case, answer)
                self._check_recorded(case, reference, runs)
                assert answer.head == self._recorded[case.id][0], "the recorded head"
        elif case.recorded:
            for configuration in CONFIGURATIONS:
                self._check_recorded(case, Interpreter(model, **configuration), runs)
            assert reference.arena_bytes == self._recorded[case.id][0], "the recorded head"
            return
        else:
            pytest.skip("needs the TFLM wheel: this seed has no recorded answer")
        for configuration in CONFIGURATIONS:
            interpreter = Interpreter(model, **configuration)
            for run, inputs in enumerate(runs):
                assert_all_equal(
                    interpreter.run(*inputs), expected[run], f"{configuration}, run {run}"
                )

    @cached_property
    def _recorded(self):
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def _record(self, case, answer):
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

    def _check_recorded(self, case, interpreter, runs):
        assert case.id in self._recorded, "no recorded answer: run `make record`"
        outputs = [interpreter.run(*inputs) for inputs in runs][-1]
        summaries = self._recorded[case.id][1:]
        for output, summary in zip(outputs, summaries, strict=True):
            if isinstance(summary, str):
                assert _summary(output) == summary, "the recorded answer"
            else:
                found, wanted = np.array(_summary(output), float), np.array(summary, float)
                np.testing.assert_allclose(found, wanted, 0, FLOAT_TOLERANCE * wanted[0])


def _wheel_agrees(finding):
    return finding.reproduced or finding.doubt == WITHOUT_ASSERTIONS


def _summary(values):
    """A digest of integers; of floats, the largest magnitude and an even sample."""
    if values.dtype.kind != "f":
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]
    flat = values.reshape(-1)
    largest = np.abs(flat[np.isfinite(flat)]).max(initial=0)
    return [f"{value:.7g}" for value in (largest, *flat[:: -(-flat.size // _RECORDED_FLOATS) or 1])]
