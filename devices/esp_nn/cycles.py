"""The cycles of ESP-NN's layers on an ESP32, from a formula fitted to published times.

For the other chips it is scaled by their published times, or by a user's calibration.
"""

import tomllib
from functools import partial
from pathlib import Path

from microtwin.devices.esp_nn.kernels import ConvLayer, DepthwiseKernel, EspVariant, Version
from microtwin.devices.work import Counts, CycleFormula, Cycles, data_of, stored_bytes
from microtwin.interpreter import Node
from microtwin.schema import Op

FORMULA = tomllib.loads(Path(__file__).with_name("cycles.toml").read_text("utf-8"))
_PRODUCTS = Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.BATCH_MATMUL


def flash_bytes(node: Node, all_weights: int) -> int:
    """Return the bytes read from flash. Weights that outgrow the cache are read for each pixel."""
    cache, weights = FORMULA["cache_bytes"], stored_bytes(node)
    if all_weights <= cache:
        return 0
    positions = node.output.size // node.output.shape[-1] if node.multiply_adds else 1
    return int(weights + (positions - 1) * max(min(weights, 3 * (weights - cache)), 0))


def cycle_counts(node: Node) -> Counts | None:
    """Return the formula's terms, or None for a layer unlike those of the published models."""
    data = data_of(node)
    if node.name in FORMULA["free"] or node.folded:
        return {}
    if node.name in FORMULA["by_elements"] and data:
        return {"elements": max(data.size, node.output.size)}
    if node.operator.opcode not in _PRODUCTS or _why_reference(node):
        return None
    if node.operator.opcode == Op.DEPTHWISE_CONV_2D:
        return {"depthwise_multiply_adds": node.multiply_adds}
    outputs = 0 if node.operator.opcode == Op.BATCH_MATMUL else node.output.size
    return {"multiply_adds": node.multiply_adds, "outputs": outputs}


def _why_reference(node: Node) -> str | None:
    if {node.input(0).type, node.input(1).type} != {"int8"}:
        return "ESP-NN has kernels for int8 only. Make the model int8 with microtwin quantize"
    if max(node.options.get("dilation_h_factor", 1), node.options.get("dilation_w_factor", 1)) > 1:
        return "it is dilated, which sends it to the reference kernel"
    return None


def _path(node: Node, variant: EspVariant, version: Version) -> str:
    if node.operator.opcode == Op.CONV_2D:
        layer = ConvLayer(node, version)
        general = "1x1" if layer.kernel_area == 1 else "general"
        return {"s3": layer.s3_conv, "p4": layer.p4_conv}.get(variant, general)
    is_depthwise = node.operator.opcode == Op.DEPTHWISE_CONV_2D
    return ConvLayer(node, version).s3_depthwise if is_depthwise and variant == "s3" else ""


def _cycles(variant: EspVariant, version: Version, node: Node, all_weights: int) -> Cycles:
    counts, flash = cycle_counts(node), flash_bytes(node, all_weights)
    if counts is None:
        slow = _why_reference(node) if node.operator.opcode in _PRODUCTS else None
        return Cycles("reference" if slow else "", None, flash, slow)
    path, slow = _path(node, variant, version), None
    if node.operator.opcode == Op.DEPTHWISE_CONV_2D and path == DepthwiseKernel.GENERIC:
        slow = "its channels miss the vector kernels. Use a multiple of 8, with a multiplier of 1"
    return Cycles(path, sum(FORMULA["cycles"][name] * n for name, n in counts.items()), flash, slow)


def cycle_formula(chip: str, variant: EspVariant, version: Version) -> CycleFormula:
    """Return the ESP32's formula, scaled by the published times of this chip or of its like."""
    like = FORMULA["like"].get(chip, chip) if variant != "ansi" else "esp32"
    scaled = FORMULA["chips"].get(like, FORMULA["chips"]["esp32"])
    guess = None
    if variant == "ansi":
        guess = "the formula was fitted to ESP-NN's optimised kernels, which are faster"
    elif like != chip:
        guess = f"no time was published for the {chip}, so the {like} stands in"
    shared = "cache_bytes", "flash_nanoseconds", "spread", "call_milliseconds"
    cost, ratios = partial(_cycles, variant, version), (scaled["fastest"], scaled["slowest"])
    return CycleFormula(cost, scaled["basis"], guess, ratios, *(FORMULA[key] for key in shared))
