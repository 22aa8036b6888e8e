"""The findings against the wheel, over every operator's generated models made odd."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, Verdict
from microtwin.interpreter.core.graph import Graph
from microtwin.schema import MicrotwinError, load_model
from support.compare import assert_all_equal
from support.generated import all_cases
from support.oddities import odd_model
from support.peers import PeerFailed, needs_tflm, run_tflm

SEEDS = range(int(os.environ.get("MICROTWIN_SEEDS", 1)))
MAY_BE_LUCKY = {"stale-shape", "missing-zero-points"}
"""Blockers under which the wheel can still be right: it writes past a tensor onto bytes that
nothing needs, an axis of 1 happens to line up, or the lost zero point was 0."""


@cache
def cases_that_tflm_loads():
    def loads(graph):
        passable = all(tensor.type != "uint16" for tensor in graph.model.main.tensors)
        return passable and all(f.verdict == Verdict.TFLM_MISBEHAVES for f in graph.findings)

    firsts = (case for case in all_cases() if case.seed == 0)
    return [case for case in firsts if loads(Graph(load_model(case.build()[0])))]


def calm(inputs):
    """Nothing near a zero point or an extreme, for faults that only some data meet."""
    return [np.full_like(x, 77) if x.dtype == np.int8 else x for x in inputs]


def equals(ours, theirs):
    try:
        assert_all_equal([x.ravel() for x in ours], [x.ravel() for x in theirs])
    except AssertionError:
        return False
    return True


def judge(model, runs):
    """What the findings claim, and whether the wheel bears them out."""
    try:
        interpreter = Interpreter(model, target="fallback")
        ours = [interpreter.run(*inputs) for inputs in runs]
    except MicrotwinError:
        return "invalid", True
    findings = interpreter.findings
    departures = [finding for finding in findings if not finding.reproduced]
    refused = any(finding.verdict == Verdict.TFLM_REFUSES for finding in findings)
    try:
        equal = list(map(equals, ours, run_tflm(model, runs, seconds=10).outputs))
    except PeerFailed:
        equal = []
    if refused:
        return "refused", not equal
    if blockers := {finding.defect for finding in departures if finding.blocks}:
        # A wrong kernel may hit on outputs that hardly vary, such as a comparison's.
        varied = len(np.unique(np.concatenate([x.ravel() for run in ours for x in run]))) > 2
        if equal and all(equal) and varied:
            return "lucky", blockers <= MAY_BE_LUCKY
        return "wrong", True
    if departures:
        return "doubtful", any(equal) or any(finding.blocks for finding in findings)
    return "equal", bool(equal) and all(equal)


@needs_tflm
@pytest.mark.parametrize("seed", SEEDS)
def test_no_finding_means_equal_and_what_always_goes_wrong_is_blocked(seed):
    claims, wrong = Counter(), []
    for case in cases_that_tflm_loads():
        oddity, model, runs = odd_model(case, seed, runs=3)
        claim, holds = judge(model, [calm(runs[0]), *runs])
        claims[claim] += 1
        wrong += [] if holds else [f"{case.id} with {oddity} is not {claim}"]
    assert not wrong
    assert min(claims["equal"], claims["wrong"]) > claims.total() / 8, claims
    assert claims["refused"] and claims["lucky"] < claims["wrong"] / 30, claims


@needs_tflm
def test_the_wheel_miscomputes_each_generated_model_that_is_said_to_go_wrong():
    claims = Counter()
    for case in cases_that_tflm_loads():
        model, runs, _ = case.build()
        if any(f.blocks and not f.reproduced for f in Graph(load_model(model)).findings):
            claims[judge(model, runs)[0]] += 1
    assert list(claims) == ["wrong"], claims
