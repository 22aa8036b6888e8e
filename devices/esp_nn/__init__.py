"""Espressif's ESP-NN, as the kernels of esp-tflite-micro call it."""

from functools import partial

from microtwin.devices.esp_nn.allocations import allocation_rules
from microtwin.devices.esp_nn.cycles import FORMULA, esp_cycles, stored_bytes
from microtwin.devices.esp_nn.defects import LONGEST_DENSE_ROW, common_defects
from microtwin.devices.esp_nn.paths import TILED_PADDED_BYTES, Variant, Version
from microtwin.devices.esp_nn.vector_defects import (
    p4_conv_defects,
    s3_conv_defects,
    s3_depthwise_defects,
    s3_other_defects,
)
from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference.access_order import is_same_address_safe
from microtwin.schema import Op

_OPERATORS = (
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D),
    *(Op.SOFTMAX, Op.ADD, Op.MUL),
)


def convolves_in_plain_c(version: Version, wrappers: Version) -> bool:
    """Old wrappers pass no filter depth, so a newer ESP-NN takes every CONV_2D for grouped."""
    return version >= (1, 2, 3) and wrappers < (1, 3, 7)


def esp_nn(variant: Variant, version: Version, wrappers: Version) -> Library:
    """`wrappers` is the version of esp-tflite-micro."""
    defects = list(common_defects(variant, wrappers))
    if variant == "s3":
        defects += () if convolves_in_plain_c(version, wrappers) else s3_conv_defects(version)
        defects += (*s3_depthwise_defects(version), *s3_other_defects(version))
    if variant == "p4":
        defects += p4_conv_defects(version)
    return Library(
        "esp-nn",
        _OPERATORS,
        variant,
        ".".join(map(str, version)),
        rules=(allocation_rules(variant, version, wrappers),),
        defects=tuple(defects),
        lifts=frozenset({"dense-no-bias-int16"}),
        # Its ADD and MUL read each element before they write it, and leave broadcasts to TFLM.
        aliasing=Aliasing(is_same_address_safe),
        cycles=partial(esp_cycles, variant, version),
    )
