"""Small models that each stand for a kind of fault that `check` must name."""

import numpy as np

from microtwin.schema import Activation
from support.builder import Builder
from support.networks import edited, lstm_network

_STRIDES = {"stride_h": 1, "stride_w": 1}
_AFTER_THE_FLATBUFFER = 4096


def dense(b, units=4, scales=0.01):
    inputs = [b.input((1, 8), "int8", 0.1), b.random_constant((units, 8), "int8", scales), None]
    b.op("FULLY_CONNECTED", inputs, [b.output((1, units), "int8", 0.2)], keep_num_dims=False)
    return b


def _followed_by(b, data):
    return b.build().ljust(_AFTER_THE_FLATBUFFER, b"\0") + bytes(data)


def outside_weights():
    b = dense(Builder())
    buffer = b.model.buffers[-1]
    weights, buffer.data = buffer.data, None
    buffer.offset, buffer.size = _AFTER_THE_FLATBUFFER, len(weights)
    return _followed_by(b, weights)


def outside_options():
    b = Builder()
    frame, result = b.input((1, 8), "int16"), b.output((1, 8), "int16")
    operator = b.custom(
        "SignalWindow", [frame, b.random_constant((8,), "int16")], [result], shift=12
    )
    options, operator.customOptions = operator.customOptions, None
    operator.largeCustomOptionsOffset = _AFTER_THE_FLATBUFFER
    operator.largeCustomOptionsSize = len(options)
    return _followed_by(b, options)


def placeholder_bytes():
    b = dense(Builder())
    b.graph.tensors[-1].buffer = b.buffer(bytes(4))
    return b.build()


def stale_dilated():
    """As Keras writes Conv2D(dilation_rate=2, name="wide") with the batch size open."""
    b = Builder()

    def layer(make, shape, name):
        open_batch = {"shape_signature": [-1, *shape], "name": f"sequential/wide/{name}"}
        return make((1, *shape), "int8", 0.1, **open_batch)

    block, margins = b.constant([2, 2], "int32"), b.constant(np.zeros((2, 2)), "int32")
    batches = layer(b.tensor, (4, 4, 1), "convolution/SpaceToBatchND")
    b.op("SPACE_TO_BATCH_ND", [b.input((1, 8, 8, 1), "int8", 0.1), block, margins], [batches])
    sums, weights = layer(b.tensor, (2, 2, 3), "convolution"), (3, 3, 3, 1)
    inputs = [batches, b.random_constant(weights, "int8", 0.002), None]
    b.op("CONV_2D", inputs, [sums], padding=1, **_STRIDES)
    b.op("BATCH_TO_SPACE_ND", [sums, block, margins], [layer(b.output, (4, 4, 3), "BiasAdd")])
    return b.build()


def stale_deconv():
    b = Builder()
    size, weights = b.constant([1, 8, 8, 3], "int32"), b.random_constant((3, 2, 2, 2))
    result = b.output((1, 1, 1, 3), shape_signature=[-1, -1, -1, 3])
    b.op("TRANSPOSE_CONV", [size, weights, b.input((1, 4, 4, 2))], [result], stride_h=2, stride_w=2)
    return b.build()


def lstm_relu():
    def rectify(b):
        b.graph.operators[1].builtinOptions.fusedActivationFunction = Activation.RELU

    return edited(lstm_network(), rectify)


def slice_ellipsis():
    b = Builder()
    bounds = [b.constant(values, "int32") for values in ([0, 0], [0, 2], [1, 1])]
    inputs = [b.input((1, 3, 3, 4)), *bounds]
    b.op("STRIDED_SLICE", inputs, [b.output((1, 3, 3, 2))], ellipsis_mask=1)
    return b.build()


def depthwise_absent_bias(channels=1):
    b = Builder()
    shape = 1, 3, 3, channels
    inputs = [b.input(shape), b.random_constant(shape), None]
    b.op("DEPTHWISE_CONV_2D", inputs, [b.output(shape)], depth_multiplier=1, **_STRIDES)
    return b.build()


def fused_relu6_at_a_dead_scale():
    b = Builder()
    inputs = [b.input((1, 8), "int8", 1e-6), b.random_constant((4, 8), "int8", 1e-5), None]
    result = b.output((1, 4), "int8", 2e-9)
    b.op("FULLY_CONNECTED", inputs, [result], fused_activation_function=Activation.RELU6)
    return b.build()


def unscaled_mean():
    b = Builder()
    inputs = [b.input((4, 2), "int8"), b.constant([1], "int32")]
    b.op("MEAN", inputs, [b.output((4,), "int8")], keep_dims=False)
    return b.build()


def product_of_a_shape():
    """As Keras writes a Dense layer over a sequence, with the batch size open."""
    b = Builder()
    shape, axis = b.tensor((3,), "int32"), b.constant([0], "int32")
    b.op("SHAPE", [b.input((1, 4, 2))], [shape])
    b.op("REDUCE_PROD", [shape, axis], [b.output((), "int32")], keep_dims=False)
    return b.build()


def one_layer(operator, source, result, count=1, **options):
    """`source` and `result` are a type, with any scale and zero point."""
    b = Builder()
    inputs = [b.input((1, 64), *source) for _ in range(count)]
    b.op(operator, inputs, [b.output((1, 64), *result)], **options)
    return b.build()


def relu6_rescaled():
    return one_layer("RELU6", ("int8", 0.1, 3), ("int8", 6 / 255, -128))


def add_int32_relu():
    return one_layer("ADD", ("int32",), ("int32",), 2, fused_activation_function=Activation.RELU)


def dead_softmax():
    return one_layer("SOFTMAX", ("int8", 7.8e-9), ("int8", 1 / 256, -128), beta=1.0)


def per_channel_dense():
    return dense(Builder(), 2, [0.01, 0.02]).build()


def densify():
    b = Builder()
    weights = b.tensor((4, 8))
    b.op("DENSIFY", [b.random_constant((4, 8))], [weights])
    b.op("FULLY_CONNECTED", [b.input((1, 8)), weights], [b.output((1, 4))], keep_num_dims=False)
    return b.build()


def open_size():
    b = Builder()
    picture = b.input((1, 1, 1, 1), shape_signature=[-1, -1, -1, 1])
    result = b.output((1, 1, 1, 2), shape_signature=[-1, -1, -1, 2])
    b.op("CONV_2D", [picture, b.random_constant((2, 3, 3, 1))], [result], padding=1, **_STRIDES)
    return b.build()


def large_picture(*quantization):
    """Its input alone takes 256 KiB as int8, and four times that as float32."""
    b = Builder()
    picture, result = b.input((1, 256, 256, 4), *quantization), (1, 128, 128, 4)
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    b.op("MAX_POOL_2D", [picture], [b.output(result, *quantization)], **window)
    return b.build()
