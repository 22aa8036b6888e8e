"""A pytest plugin that reports the cases which ../shared would supply as skipped without it."""

import pytest

from support.shared import SHARED

COUNTS = {
    "test_arena.py::test_shared_model": 306,
    "test_measured_builds.py::test_arena": 596,
    "test_models.py::test_arena_equals_tflm": 44,
    "test_models.py::test_every_tensor_equals_tflm": 44,
    "test_models_beyond_tflm.py::test_outputs_equal_litert": 7,
    "test_upstream_cases.py::test_circle_case": 193,
    "test_upstream_cases.py::test_invalid_circle_model": 147,
    "test_upstream_cases.py::test_tflm_layer": 66,
    "test_reader.py::test_real_models_read_as_the_generated_bindings_read_them": 54,
    "test_writer.py::test_the_wheel_gives_the_same_outputs_from_the_written_file": 44,
    "test_command.py::test_real_models": 54,
    "test_real_models.py::test_a_shared_model_compiles_exactly": 272,
    "test_real_models.py::test_esphome_is_left_with_no_defect_and_the_same_outputs": 44,
    "test_real_models.py::test_the_wheel_runs_the_repaired_model_as_it_was_meant": 33,
    "test_real_models.py::test_the_wheel_gives_the_same_bits_in_the_reported_head": 44,
}
"""How many cases each test that is parametrised by the folder's content has."""

collected = {}


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name):
    items = yield
    test = f"{collector.path.name}::{name}"
    if test not in COUNTS:
        return items
    collected[test] = len(items)
    if SHARED.is_dir():
        return items
    return [
        pytest.Function.from_parent(collector, name=f"{name}[{number}]", callobj=_skip)
        for number in range(COUNTS[test])
    ]


def _skip():
    pytest.skip("the reference models in ../shared are absent")
