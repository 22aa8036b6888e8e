"""The conditions under which an exported header stops the firmware's build.

TFLM states neither its version nor its kernels, so they are inferred from headers and macros.
"""

from collections.abc import Iterator, Sequence
from datetime import date

from microtwin.devices import Device, load_device, oldest_day
from microtwin.interpreter import Graph
from microtwin.passes.planning import audit_plan
from microtwin.static_alloc import OFFLINE_PLAN

_ADDED_HEADERS = {
    date(2022, 3, 2): "micro/micro_allocation_info.h",
    date(2022, 5, 25): "micro/kernels/reduce.h",
    date(2022, 9, 13): "micro/micro_log.h",
    date(2023, 3, 2): "micro/kernels/unidirectional_sequence_lstm.h",
    date(2023, 5, 18): "micro/micro_common.h",
    date(2023, 6, 20): "micro/kernels/reshape.h",
    date(2023, 8, 31): "micro/kernels/strided_slice.h",
    date(2023, 11, 7): "micro/kernels/transpose_conv.h",
    date(2024, 9, 9): "micro/kernels/batch_matmul.h",
    date(2025, 2, 5): "micro/kernels/maximum_minimum.h",
    date(2025, 3, 20): "micro/kernels/transpose.h",
    date(2025, 10, 17): "micro/kernels/decode_state.h",
    date(2025, 11, 10): "micro/kernels/dynamic_update_slice.h",
    date(2026, 7, 1): "kernels/internal/reference/broadcast_loop.h",
}
"""Headers that TFLM's own kernels include, and so every port has, by the day they were added."""

_CMSIS_NN, _HELIUM = "MICROTWIN_SEES_CMSIS_NN", "defined(__ARM_FEATURE_MVE)"
_LIBRARIES = {
    "cortex-m4": (f"!{_CMSIS_NN} && defined(__arm__)", "TFLM's reference kernels"),
    "cortex-m4-cmsis-nn": (f"{_CMSIS_NN} && !{_HELIUM}", "CMSIS-NN without Helium"),
    "cortex-m55-cmsis-nn": (f"{_CMSIS_NN} && {_HELIUM}", "CMSIS-NN on Helium"),
    "esp32": (f"!{_CMSIS_NN} && (defined(ESP_NN) || defined(ESP_PLATFORM))", "ESP-NN"),
}
"""A device for each kernel library, with the preprocessor's test for it and its name."""


def build_checks(graphs: Sequence[Graph], device: Device) -> dict[str, object]:
    """Return the values for the template `build_checks`."""
    needed = max(oldest_day(graph, device.build) for graph in graphs)
    seen = max((day for day in _ADDED_HEADERS if day <= needed), default=None)
    return {
        "sizes": device.build.abi.sizes,
        "oldest_day": needed,
        "dated_header": seen and f"tensorflow/lite/{_ADDED_HEADERS[seen]}",
        "unsafe_libraries": list(_unsafe_libraries(graphs, device)),
    }


def _unsafe_libraries(graphs: Sequence[Graph], device: Device) -> Iterator[tuple[str, str]]:
    """Yield the libraries under which a plan overwrites live tensors, unless it was forced."""
    planned = [g for g in graphs if OFFLINE_PLAN in g.model.metadata and not audit_plan(g, device)]
    for name, library in _LIBRARIES.items() if planned else ():
        other = load_device(name)
        if not _are_alike(other, device) and any(audit_plan(graph, other) for graph in planned):
            yield library


def _are_alike(first: Device, second: Device) -> bool:
    """Return whether the preprocessor's tests cannot tell their kernel libraries apart."""
    helium = [device.build.library.variant == "helium" for device in (first, second)]
    return first.kernels == second.kernels and helium[0] == helium[1]
