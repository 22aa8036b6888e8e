"""AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D."""

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import ModelError, Padding
from support.builder import Builder
from support.cases import Family
from support.windows import draw_window

family = Family(__file__)

POOLS = "AVERAGE_POOL_2D", "MAX_POOL_2D"


def add_pool(b, operator, quantization, output_quantization, type):
    window = draw_window(b, largest_taps=b.choice(3, 9))
    batches, depth = b.integer(1, 2), b.integer(1, 20)
    b.op(
        operator,
        [b.input((batches, *window.input, depth), type, *quantization)],
        [b.output((batches, *window.output, depth), type, *output_quantization)],
        filter_height=window.taps[0],
        filter_width=window.taps[1],
        **window.options,
    )


@family.generator(
    ("L2_POOL_2D", "float32"),
    *((pool, type) for pool in POOLS for type in ("float32", "int8", "int16", "uint8")),
)
def pool(b, kind):
    operator, type = kind
    quantization = b.quantization(type)
    add_pool(b, operator, quantization, quantization, type)


@family.generator(*POOLS, seeds=2)
def scale_that_differs_slightly(b, operator):
    add_pool(b, operator, (0.05, 3), (0.0500005, 3), "int8")


@family.generator(*POOLS, seeds=2)
def quantization_that_differs(b, operator):
    add_pool(b, operator, (0.05, 3), b.choice((0.06, 3), (0.05, 4)), "int8")


def square_pool(b, operator, taps, stride, padding, output, values=None):
    data = b.input((1, 4, 4, 2), values=values)
    options = {"filter_height": taps, "filter_width": taps, "stride_h": stride, "stride_w": stride}
    b.op(operator, [data], [b.output((1, output, output, 2))], padding=padding, **options)


@family.generator(*POOLS, seeds=1)
def window_far_larger_than_the_image(b, operator):
    square_pool(b, operator, 30_001, 1, Padding.SAME, 4)


@family.generator("MAX_POOL_2D", seeds=1)
def values_that_are_not_finite(b, operator):
    values = b.rng.choice([np.nan, np.nan, -np.inf, np.inf, 1.0], 32)
    square_pool(b, operator, 2, 2, Padding.VALID, 2, values)


test_generated = family.test()


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "message"),
    [
        (0, 1, Padding.SAME, "kernel size of 0"),
        (2, 0, Padding.SAME, "stride of 0"),
        (7, 1, Padding.VALID, "kernel of 7 does not fit an input of 4"),
        (2, 1, 5, "unknown padding 5"),
        (2, 2, Padding.VALID, r"the inputs give \[1, 2, 2, 2\]"),
    ],
)
def test_refusals(taps, stride, padding, message):
    b = Builder()
    square_pool(b, "MAX_POOL_2D", taps, stride, padding, 4)
    with pytest.raises(ModelError, match=message):
        Interpreter(b.build()).prepare()
