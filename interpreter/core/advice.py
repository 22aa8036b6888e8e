"""What to change in a conversion, in the terms of the converter that made the file.

The constants are for TensorFlow's, and work as written with TensorFlow 2.22 and Keras 3.16. The
other converters' options were not tried.
"""

from microtwin.schema import Model, Op

FULL_INTEGER = (
    "Convert with optimizations = [tf.lite.Optimize.DEFAULT], a representative_dataset and "
    "target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]"
)
NO_FLOAT16 = (
    "Leave target_spec.supported_types unset. Then, for float32, leave optimizations unset too. "
    f"For int8: {FULL_INTEGER[0].lower()}{FULL_INTEGER[1:]}"
)
FIXED_SHAPES = (
    "Convert with every input size fixed, the batch too: "
    "x = keras.Input(shape, batch_size=1); keras.Model(x, model(x))"
)
NO_FLEX = (
    "Convert without tf.lite.OpsSet.SELECT_TF_OPS. A recurrent layer needs batch_size=1 on the "
    "keras.Input, and for int8 unroll=True as well"
)
DENSE_WEIGHTS = "Convert without tf.lite.Optimize.EXPERIMENTAL_SPARSITY in optimizations"
LIVE_RANGE = (
    "Calibrate on real inputs, scaled as in training. If this layer's values still hardly vary, "
    "the network is untrained or dead before it"
)
OWN_LAYER = "Make the activation a layer of its own"
REPLACE_LAYER = "Replace the layer that needs it and convert again"
REPLACEMENTS: dict[int, str] = {
    Op.STABLEHLO_COMPOSITE: "Run `microtwin fix`, which replaces it by its decomposition",
    Op.TILE: 'If it comes from UpSampling2D, use Resizing(height, width, interpolation="nearest")',
    Op.GELU: 'Use the activation "silu" in place of "gelu", and train again',
}
"""What to use in place of each operator that TFLM lacks."""

_FULL_INTEGER_WITH = {
    "litert-torch": "Quantise with a static int8 recipe of ai-edge-quantizer",
    "onnx2tf": "Run onnx2tf with -oiqt and -cind, and take its full_integer_quant file",
    "TinyNeuralNetwork": "Use its PostQuantizer, and convert with quantize_target_type='int8'",
    "ONE": "Quantise the original model's weights and activations to int8, and convert that",
}
_FIXED_SHAPES_WITH = {
    "litert-torch": "Convert with sample inputs of the real size, and without dynamic_shapes",
    "onnx2tf": "Run onnx2tf with every input size fixed: -b 1, or -ois name:1,...",
    "TinyNeuralNetwork": "Convert with a dummy input of the real size",
    "ONE": "Fix every input size of the original model, the batch too, and convert it again",
}
_UNROLL = (
    "A loop makes a tensor's size vary. Convert the recurrent layer with unroll=True, or write the "
    "loop out"
)


def converter_of(model: Model) -> str | None:
    """Return the name of the converter that made a model, or None for TensorFlow's or no clue."""
    if model.format == "circle":
        return "ONE"
    if "keep_stablehlo_constant" in model.metadata:
        return "litert-torch"
    return next((name for name in _FULL_INTEGER_WITH if model.description.startswith(name)), None)


def fitted(fix: str, model: Model, subgraph: int | None = None) -> str:
    """Return advice for TensorFlow's converter as it applies to this model and its subgraph."""
    inputs = (model.main.tensors[index] for index in model.main.inputs)
    is_open = any(-1 in (tensor.shape_signature or ()) for tensor in inputs)
    if fix == FIXED_SHAPES and subgraph and not is_open:
        return _UNROLL
    if (converter := converter_of(model)) is None:
        return fix
    if fix == NO_FLOAT16:
        return f"Take the float32 model. For int8: {_FULL_INTEGER_WITH[converter]}"
    if fix in (NO_FLEX, REPLACEMENTS[Op.TILE]):
        return REPLACE_LAYER
    fix = fix.replace(FULL_INTEGER, _FULL_INTEGER_WITH[converter])
    return fix.replace(FIXED_SHAPES, _FIXED_SHAPES_WITH[converter])
