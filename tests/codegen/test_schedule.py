"""Depth-first schedules of whole networks, and the validator that checks them."""

from dataclasses import replace

import pytest

from microtwin.codegen import Target
from microtwin.codegen.memory.validator import InvalidSchedule, validate
from support.branching import branching_network
from support.builder import Builder
from support.compiled import OPTIMIZED, assert_compiles_exactly, compiled
from support.programs import needs
from support.small_layers import VALID, convolution, data, like

VARIANTS = [
    {},
    {"input_rows": True},
    {"ram": 2**20},
    {"target": Target(small=True)},
    {"arithmetic": "single-rounding"},
    {"compiler": "clang", "flags": OPTIMIZED},
    {"flags": OPTIMIZED},
]


@needs("cc")
@needs("clang")
@pytest.mark.parametrize("seed", range(4 * len(VARIANTS)))
def test_random_network(seed):
    assert_compiles_exactly(*branching_network(seed), **VARIANTS[seed % len(VARIANTS)])


def bottleneck(shape=(1, 32, 32, 2), kernel=(3, 3)):
    """A small input and output, with two wide tensors between them."""
    b = Builder()
    x = convolution(b, data(b, shape), kernel, 16, output=False)
    x = convolution(b, x, kernel, 16, depthwise=True, output=False)
    convolution(b, x, (1, 1), 1)
    return b.build(), [b.sample()]


def test_wide_tensors_never_exist_whole():
    model, row = bottleneck()[0], 32 * 16
    assert compiled(model).arena < 32 * 32 * 2 + 6 * row
    assert compiled(model, input_rows=True).arena < 32 * 32 + 6 * row


def test_a_budget_fuses_only_what_it_must():
    model, wide = bottleneck()[0], 32 * 32 * 16
    roomy, tight, hopeless = (compiled(model, ram=ram) for ram in (4 * wide, wide // 2, 100))
    assert roomy.schedule.cuts == [0, 1, 2, 3] and len(roomy.schedule.calls) == 3
    assert tight.schedule.cuts == [0, 3] and tight.arena <= wide // 2
    assert hopeless.arena == compiled(model).arena


@needs("cc")
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((1, 1, 4001, 2), (1, 5)), ((1, 4001, 1, 2), (5, 1)), ((3, 9, 7, 2), (3, 3))],
)
def test_long_signals_and_batches_are_scheduled_in_few_steps(shape, kernel):
    model, runs = bottleneck(shape, kernel)
    program = assert_compiles_exactly(model, runs)
    assert program.arena < runs[0][0].size * 4 and len(program.schedule.calls) < 1200


@needs("cc")
@pytest.mark.parametrize("type", ["int8", "int16", "float32"])
def test_a_window_taller_than_the_row_pointers(type):
    b = Builder()
    x = convolution(b, data(b, (2, 50, 2, 2), type), (40, 1), 3, output=False)
    window = {"filter_height": 37, "filter_width": 2, "stride_h": 5, "stride_w": 1}
    b.op("AVERAGE_POOL_2D", [x], [like(b, x, (2, 3, 1, 3))], padding=VALID, **window)
    assert_compiles_exactly(b.build(), [b.sample()])


def test_silu_is_one_table():
    b = Builder()
    x = data(b, (1, 8, 8, 4))
    gate = b.tensor(x.shape, "int8", 1 / 256, -128)
    b.op("LOGISTIC", [x], [gate])
    b.op("MUL", [x, gate], [like(b, x, x.shape)])
    (layer,) = assert_compiles_exactly(b.build(), [b.sample()]).layers
    assert len(layer.inputs) == 1 and layer.primitive.table is not None


def _with_offsets(schedule, change):
    storage = max(schedule.offsets, key=lambda s: len(schedule.offsets[s]))
    return replace(
        schedule, offsets=schedule.offsets | {storage: change(schedule.offsets[storage])}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: _with_offsets(s, lambda at: [at[0]] * len(at)), "lost row|overlap"),
        (lambda s: _with_offsets(s, lambda at: [*at[:-1], s.size - 4]), "outside the arena"),
        (lambda s: replace(s, calls=[s.calls[1], s.calls[0], *s.calls[2:]]), "lost row"),
        (lambda s: replace(s, calls=s.calls[:-1]), "does not run to its end"),
        (lambda s: replace(s, calls=[s.calls[0], *s.calls]), "skips or repeats"),
    ],
)
def test_the_validator_refuses_a_damaged_schedule(damage, message):
    program = compiled(bottleneck()[0])
    loops, storages = [layer.loop for layer in program.layers], program.lowered.storages
    validate(program.schedule, loops, storages)
    with pytest.raises(InvalidSchedule, match=message):
        validate(damage(program.schedule), loops, storages)
