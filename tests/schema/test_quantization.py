"""Real values as tensors store them."""

import numpy as np
import pytest

from microtwin.schema import Tensor, quantize


@pytest.mark.parametrize("real", ["float16", "float32", "float64"])
@pytest.mark.parametrize("type", ["int8", "int16", "int32", "uint32", "int64", "uint64"])
def test_a_float_beyond_a_plain_integer_tensor_is_clipped_and_never_wraps(real, type):
    low, two, high = quantize(np.array([-np.inf, 2.5, np.inf], real), Tensor(0, "x", (3,), type))
    bounds = np.iinfo(type)
    assert (low, two) == (bounds.min, 2)
    assert high == (bounds.max if bounds.bits < 64 else int(np.nextafter(float(bounds.max), 0)))
