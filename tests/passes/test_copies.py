"""Slices and concatenations that lie on what they copy: the plan, and the validator."""

import pytest

from microtwin.schema import load_model
from microtwin.static_alloc import TensorKey
from microtwin.static_alloc.offline import OFFLINE_PLAN, encode_offline_plan
from microtwin.tools.check import check_model
from microtwin.tools.optimize import optimize_model
from support.builder import Builder
from support.networks import edited
from support.peers import needs_tflm, run_tflm
from support.splitting import bits

ROW = 32


def shifted_window(axis=1):
    """Tensor 0 has 8 rows. Its last 6 (tensor 2) and the 2 of tensor 1 give tensor 3."""
    b = Builder()
    sizes = [[n if i == axis else extent for i, extent in enumerate((1, 8, 8))] for n in (8, 2, 6)]
    old, new, rest = b.input(sizes[0]), b.input(sizes[1]), b.tensor(sizes[2])
    window = b.output(sizes[0])
    begin = [2 * (i == axis) for i in range(3)]
    b.op("SLICE", [old, b.constant(begin, "int32"), b.constant(sizes[2], "int32")], [rest])
    b.op("CONCATENATION", [rest, new], [window], axis=axis)
    return b.build(), [b.sample()]


def with_rows(model, *rows):
    offsets = {TensorKey(0, index): int(row * ROW) for index, row in enumerate(rows)}
    plan = encode_offline_plan(load_model(model), offsets)
    return edited(model, lambda b: b.metadata(OFFLINE_PLAN, plan))


@needs_tflm
def test_the_planner_lays_copies_on_their_sources():
    model, runs = shifted_window()
    result = optimize_model(model, split=True)
    assert (result.report.before.head, result.report.after.head) == (16 * ROW, 10 * ROW)
    assert bits(run_tflm(result.data, runs).outputs) == bits(run_tflm(model, runs).outputs)


@needs_tflm
@pytest.mark.parametrize(
    ("axis", "rows", "safe"),
    [
        (1, (0, 8, 2, 2), True),
        (1, (0, 20, 2, 2), True),
        (1, (0, 8, 2, 2.5), False),  # The first piece's copy spills onto the second.
        (1, (0, 2, 20, 40), False),  # Two inputs that are live together.
        (1, (0, 10, 20, 8), False),  # The second piece lies on the rows of the first.
        (2, (20, 8, 2, 2), False),  # Interleaved, so no piece is where it belongs.
    ],
)
def test_the_validator_agrees_with_the_wheel(axis, rows, safe):
    model, runs = shifted_window(axis)
    planned = with_rows(model, *rows)
    assert check_model(planned, "esp32").passed == safe
    assert (bits(run_tflm(planned, runs).outputs) == bits(run_tflm(model, runs).outputs)) == safe


def test_nothing_may_overwrite_rows_that_a_slice_shares():
    b = Builder()
    whole, half, negated = b.input((1, 8, 8)), b.output((1, 4, 8)), b.output((1, 8, 8))
    b.op("SLICE", [whole, b.constant([0, 4, 0], "int32"), b.constant(half.shape, "int32")], [half])
    b.op("NEG", [whole], [negated])
    assert check_model(with_rows(b.build(), 0, 4, 8)).passed
    assert check_model(with_rows(b.build(), 0, 8, 0)).passed
    (blocker,) = check_model(with_rows(b.build(), 0, 4, 0)).blockers
    assert "tensor 1" in blocker.message
