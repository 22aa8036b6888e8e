"""The one meaning of "equal to TFLM", and the configurations that must all be."""

import numpy as np

from support.builder import random_values

FLOAT_TOLERANCE = 1e-4

CONFIGURATIONS = [
    {"target": target, "allocator": allocator, "inplace": inplace}
    for target in ("fallback", "native")
    for allocator in ("static", "dynamic")
    for inplace in (False, True)
]


def assert_equal(actual, expected, context=""):
    """Integers in every bit; floats within 1e-4 of the tensor's largest finite magnitude."""
    expected = np.asarray(expected)
    assert actual.dtype == expected.dtype, context
    assert actual.squeeze().shape == expected.squeeze().shape, context
    expected = expected.reshape(actual.shape)
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, 0, FLOAT_TOLERANCE * largest, err_msg=context)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=context)


def assert_all_equal(actual, expected, context=""):
    assert len(actual) == len(expected), context
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        assert_equal(*pair, f"{context}, output {position}")


def random_runs(interpreter, count, seed=0):
    """`count` lists of inputs."""
    rng = np.random.default_rng(seed)
    return [[random_values(rng, t.shape, t.type) for t in interpreter.inputs] for _ in range(count)]
