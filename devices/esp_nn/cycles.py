"""The cycles of ESP-NN's layers on an ESP32, from a formula fitted to published times.

The other chips have no formula. There it is only the yardstick that a calibration scales.
"""

import tomllib
from pathlib import Path

from microtwin.devices.esp_nn.paths import (
    DepthwisePath,
    Layer,
    Variant,
    Version,
    p4_conv_path,
    s3_conv_path,
    s3_depthwise_path,
)
from microtwin.devices.work import Counts, Cycles, data_of
from microtwin.interpreter import Node

FORMULA = tomllib.loads(Path(__file__).with_name("cycles.toml").read_text("utf-8"))
_PRODUCTS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"


def stored_bytes(node: Node) -> int:
    return sum(len(tensor.data) for tensor in node.inputs if tensor.data is not None)


def flash_bytes(node: Node, all_weights: int) -> int:
    """A layer whose weights outgrow the cache reads them again for each output position."""
    cache, weights = FORMULA["cache_bytes"], stored_bytes(node)
    if all_weights <= cache:
        return 0
    positions = node.output.size // node.output.shape[-1] if node.multiply_adds else 1
    return int(weights + (positions - 1) * max(min(weights, 3 * (weights - cache)), 0))


def cycle_counts(node: Node) -> Counts | None:
    """The formula's terms. None for a layer unlike those of the published models."""
    data = data_of(node)
    if node.name in FORMULA["free"] or node.folded:
        return {}
    if node.name in FORMULA["by_elements"] and data:
        return {"elements": max(data.size, node.output.size)}
    if node.name not in _PRODUCTS or _why_reference(node):
        return None
    if node.name == "DEPTHWISE_CONV_2D":
        return {"depthwise_multiply_adds": node.multiply_adds}
    outputs = 0 if node.name == "BATCH_MATMUL" else node.output.size
    return {"multiply_adds": node.multiply_adds, "outputs": outputs}


def _why_reference(node: Node) -> str | None:
    if {node.input(0).type, node.input(1).type} != {"int8"}:
        return "ESP-NN has kernels for int8 only. Quantise the model to int8"
    if max(node.options.get("dilation_h_factor", 1), node.options.get("dilation_w_factor", 1)) > 1:
        return "it is dilated, which sends it to the reference kernel"
    return None


def _path(node: Node, variant: Variant, version: Version) -> str:
    if node.name == "CONV_2D" and variant in ("s3", "p4"):
        return (s3_conv_path if variant == "s3" else p4_conv_path)(Layer.of(node), version)
    if node.name == "CONV_2D":
        return "1x1" if Layer.of(node).taps == 1 else "general"
    if node.name == "DEPTHWISE_CONV_2D" and variant == "s3":
        return s3_depthwise_path(Layer.of(node), version)
    return ""


def esp_cycles(variant: Variant, version: Version, node: Node, all_weights: int) -> Cycles:
    counts, flash = cycle_counts(node), flash_bytes(node, all_weights)
    if counts is None:
        slow = _why_reference(node) if node.name in _PRODUCTS else None
        return Cycles("reference" if slow else "", None, flash, slow)
    path, slow = _path(node, variant, version), None
    if node.name == "DEPTHWISE_CONV_2D" and path == DepthwisePath.GENERIC:
        slow = "its channels miss the vector kernels. Use a multiple of 8, with a multiplier of 1"
    return Cycles(path, sum(FORMULA["cycles"][name] * n for name, n in counts.items()), flash, slow)
