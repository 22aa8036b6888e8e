"""Deciding whether an operator and its operand types are supported, and advising if not."""

from microtwin.interpreter import type_rules
from microtwin.interpreter.custom import is_shipped, registration
from microtwin.interpreter.node import Node
from microtwin.interpreter.registry import CONFIGURE, Registration
from microtwin.schema import Op

FULL_INTEGER = (
    "Convert with a representative_dataset and target_spec.supported_ops = "
    "[tf.lite.OpsSet.TFLITE_BUILTINS_INT8]"
)
_REPLACE_LAYER = "Replace the layer that needs it and convert again"
_NPU_OPERATORS = {"ethos-u", "edgetpu-custom-op", "NeutronGraph", "RUN_MODEL"}
_WEIGHTED = {"int8", "uint8", "int4"}


def find_registration(node: Node) -> Registration:
    """The node's entry in the configure table, its types checked against it."""
    found = _look_up(node)
    allowed = node.graph.operators
    if allowed is not None and node.name not in allowed:
        fix = "Add it to `operators`"
        raise node.error("is not among this interpreter's operators", fix=fix, cause="resolver")
    for tensor in (*node.inputs, *node.outputs):
        if tensor.encoding:
            fix = "Export the model again with plain, dense weights"
            raise node.error(f"is {tensor.encoding}", tensor, fix, cause="encoding")
        if not tensor.is_numeric:
            message = f"has the type {tensor.type}, which no microcontroller runtime has"
            raise node.error(message, tensor, _REPLACE_LAYER, cause="types")
    _check_types(node, found)
    return found


def _look_up(node: Node) -> Registration:
    opcode, name = node.operator.opcode, node.name
    if opcode in CONFIGURE:
        return CONFIGURE[opcode]
    if opcode == Op.CUSTOM and (kernel := node.graph.custom_op(name)):
        if not is_shipped(kernel):
            fix = "Register the firmware's own kernel for it with AddCustom"
            node.tflm_refuses("is a custom operator that TFLM lacks", fix=fix, cause="custom")
        return registration(kernel)
    if name in _NPU_OPERATORS:
        fix = "Use the model as it was before the NPU's compiler"
        raise node.error("is a program compiled for an NPU", fix=fix, cause="npu")
    if opcode != Op.CUSTOM:
        fix = _REPLACE_LAYER
        raise node.error("is not an operator of TFLM or onert-micro", fix=fix, cause="operator")
    if name.startswith("Flex"):
        fix = (
            "Convert without tf.lite.OpsSet.SELECT_TF_OPS; for a recurrent layer, "
            "fix the batch size or pass unroll=True"
        )
        raise node.error("is a Flex operator, which needs all of TensorFlow", fix=fix, cause="flex")
    fix = f"Call interpreter.register_custom_op({name!r}, fn) before prepare, or pass --plugin"
    raise node.error("is a custom operator with no registered kernel", fix=fix, cause="custom")


def _check_types(node: Node, found: Registration) -> None:
    operands = (node.optional_input(i) for i in range(len(node.operator.inputs)))
    inputs = tuple(tensor.type if tensor else None for tensor in operands)
    outputs = tuple(tensor.type for tensor in node.outputs)
    if type_rules.any_matches(found.types, inputs, outputs):
        return
    types = type_rules.describe(inputs, outputs)
    if not type_rules.any_matches(found.extra_types, inputs, outputs):
        accepted = "; ".join((*found.types, *found.extra_types))
        raise node.error(f"has the types {types}, but accepts only: {accepted}", cause="types")
    if not found.types:
        node.tflm_refuses("TFLM has no such operator", fix=_REPLACE_LAYER, cause="operator")
    elif "float16" in inputs:
        fix = "Convert without tf.float16 in target_spec.supported_types"
        node.tflm_refuses("TFLM has no float16 weights", fix=fix, cause="float16")
    elif outputs[:1] == ("float32",) and "float32" in inputs and _WEIGHTED & set(inputs):
        message = f"TFLM has no hybrid (dynamic-range) quantisation: {types}"
        node.tflm_refuses(message, fix=FULL_INTEGER, cause="hybrid")
    elif "uint8" in inputs + outputs:
        message = f"TFLM has no legacy uint8 quantisation: {types}"
        node.tflm_refuses(message, fix=FULL_INTEGER, cause="uint8")
    else:
        fix = f"Change the layer so that it has one of: {'; '.join(found.types)}"
        node.tflm_refuses(f"TFLM has no kernel for {types}", fix=fix, cause="types")
