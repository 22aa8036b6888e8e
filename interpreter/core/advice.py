"""What to change in a conversion. Each works as written with TensorFlow 2.22 and Keras 3.16."""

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
REPLACEMENTS = {
    "STABLEHLO_COMPOSITE": "Run `microtwin fix`, which replaces it by its decomposition",
    "TILE": 'If it comes from UpSampling2D, use Resizing(height, width, interpolation="nearest")',
    "GELU": 'Use the activation "silu" in place of "gelu", and train again',
}
"""By an operator that TFLM lacks."""
