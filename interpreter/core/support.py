"""Deciding whether an operator and its operand types are supported, and advising if not."""

from collections.abc import Collection

from microtwin.interpreter.core import advice, type_rules
from microtwin.interpreter.core.custom import Kernel, registration
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.registry import CONFIGURE, CONFIGURE_CUSTOM, Registration
from microtwin.schema import Op

_NPU_OPERATORS = {"ethos-u", "edgetpu-custom-op", "NeutronGraph"}
_WEIGHTED = {"int8", "uint8", "int4"}


def find_registration(
    node: Node, kernel: type[Kernel] | None, allowed: Collection[str] | None
) -> Registration:
    """Return the node's entry in the configure table, its types checked against it."""
    found = _look_up(node, kernel)
    if allowed is not None and node.name not in allowed:
        fix = "Add it to `operators`"
        raise node.error("is not among this interpreter's operators", fix=fix, cause=Cause.RESOLVER)
    for tensor in (*node.inputs, *node.outputs):
        if tensor.encoding:
            plain = "Export the model again with plain, dense weights"
            fix = advice.DENSE_WEIGHTS if tensor.encoding == "sparse" else plain
            raise node.error(f"is {tensor.encoding}", tensor, fix, cause=Cause.ENCODING)
        if not tensor.is_numeric:
            message = f"has the type {tensor.type}, which no microcontroller runtime has"
            fix = advice.NO_FLEX if tensor.type == "variant" else advice.REPLACE_LAYER
            raise node.error(message, tensor, fix, cause=Cause.TYPES)
    _check_types(node, found)
    return found


def _look_up(node: Node, kernel: type[Kernel] | None) -> Registration:
    opcode, name = node.operator.opcode, node.name
    if opcode in CONFIGURE:
        return CONFIGURE[opcode]
    if opcode == Op.CUSTOM and kernel:
        message = "is a custom operator that TFLM lacks"
        fix = "Register the firmware's own kernel for it with AddCustom"
        doubt = "whoever has its kernel here may have one for the firmware too"
        node.tflm_refuses("custom-operator", message, fix=fix, cause=Cause.CUSTOM, doubt=doubt)
        return registration(kernel)
    if opcode == Op.CUSTOM and name in CONFIGURE_CUSTOM:
        return CONFIGURE_CUSTOM[name]
    if opcode == Op.RUN_MODEL or name in _NPU_OPERATORS:
        fix = "Use the model as it was before the NPU's compiler"
        raise node.error("is a program compiled for an NPU", fix=fix, cause=Cause.NPU)
    if opcode == Op.DENSIFY:
        message = "unpacks weights that the converter's sparsity option packed"
        raise node.error(message, fix=advice.DENSE_WEIGHTS, cause=Cause.ENCODING)
    if opcode != Op.CUSTOM:
        fix = advice.REPLACE_LAYER
        raise node.error("is not an operator of TFLM or onert-micro", fix=fix, cause=Cause.OPERATOR)
    if name.startswith("Flex"):
        message = "is a Flex operator, which needs all of TensorFlow"
        raise node.error(message, fix=advice.NO_FLEX, cause=Cause.FLEX)
    fix = f"Call interpreter.register_custom_op({name!r}, fn) before prepare, or pass --plugin"
    raise node.error("is a custom operator with no registered kernel", fix=fix, cause=Cause.CUSTOM)


def _check_types(node: Node, found: Registration) -> None:
    inputs = tuple(tensor.type if tensor else None for tensor in node.operands)
    outputs = tuple(tensor.type for tensor in node.outputs)
    if type_rules.any_matches(found.types, inputs, outputs):
        return
    if not type_rules.any_matches(found.extra_types, inputs, outputs):
        message = type_rules.explain(found.types + found.extra_types, inputs, outputs, node.roles)
        raise node.error(message, cause=Cause.TYPES)
    types, fix = type_rules.describe(inputs, outputs), advice.FULL_INTEGER
    if not found.types:
        defect, cause, message = "missing-operator", Cause.OPERATOR, "TFLM has no such operator"
        replacement = advice.REPLACEMENTS.get(node.operator.opcode, advice.REPLACE_LAYER)
        fix = _for_shapes(node) or replacement
    elif "float16" in inputs:
        defect, cause, message = "float16-weights", Cause.FLOAT16, "TFLM has no float16 weights"
        fix = advice.NO_FLOAT16
    elif outputs[:1] == ("float32",) and "float32" in inputs and _WEIGHTED & set(inputs):
        defect, cause = "hybrid", Cause.HYBRID
        message = f"TFLM has no hybrid (dynamic-range) quantisation: {types}"
        fix = f"Run `microtwin quantize` with some samples, or convert again. {fix}"
    elif "uint8" in inputs + outputs:
        defect, cause = "legacy-uint8", Cause.UINT8
        message = f"TFLM has no legacy uint8 quantisation: {types}"
    else:
        defect, cause = "missing-types", Cause.TYPES
        message = f"{type_rules.explain(found.types, inputs, outputs, node.roles)} for TFLM"
        is_16x8 = "int16" in outputs and any(row.endswith("int8") for row in found.types)
        fix = f"Use int8 in place of 16x8: {fix}" if is_16x8 else "Give the layer that type"
        fix = _for_shapes(node) or fix
    node.tflm_refuses(defect, message, fix=fix, cause=cause)


def _for_shapes(node: Node) -> str | None:
    """Return the advice for a node that computes a shape, which a converter can work out itself."""
    folded = node.operator.opcode == Op.SHAPE or all(map(node.is_constant, node.inputs))
    whole = all(tensor.type in ("int32", "int64") for tensor in node.outputs)
    return advice.FIXED_SHAPES if whole and folded else None
