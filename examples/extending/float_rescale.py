"""A plugin with a CONV_2D target: an accelerator that rescales its sums in float32."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter import Decline, Kernel, register_kernel
from microtwin.schema import Activation, Padding


class FloatRescaleConv(Kernel):
    def configure(self, node):
        source, weights, options = node.input(0), node.input(1), node.options
        if (
            (source.type, weights.type) != ("int8", "int8")
            or weights.shape[3] != source.shape[3]
            or (options.dilation_h_factor, options.dilation_w_factor) != (1, 1)
            or options.fused_activation_function not in (Activation.NONE, Activation.RELU)
        ):
            raise Decline
        scale, self.zero_point = node.quantization(source)
        output_scale, self.output_zero_point = node.quantization(node.output)
        self.factors = weights.quantization.scales * np.float32(scale / output_scale)
        relu = options.fused_activation_function == Activation.RELU
        self.lowest = self.output_zero_point if relu else -128
        self.strides = options.stride_h, options.stride_w
        self.padding = [(0, 0)] * 4
        for axis, stride in enumerate(self.strides, start=1):
            if options.padding == Padding.SAME:
                reach = (node.output.shape[axis] - 1) * stride + weights.shape[axis]
                missing = max(reach - source.shape[axis], 0)
                self.padding[axis] = missing // 2, missing - missing // 2

    def execute(self, io):
        source, weights, *bias = io.inputs
        image = np.pad(source.astype(np.int32) - self.zero_point, self.padding)
        windows = sliding_window_view(image, weights.shape[1:3], axis=(1, 2))
        sums = np.einsum(
            "nyxchw,ohwc->nyxo", windows[:, :: self.strides[0], :: self.strides[1]], weights
        )
        if bias and bias[0].size:
            sums += bias[0]
        steps = np.rint(sums.astype(np.float32) * self.factors)
        io.output[...] = np.clip(steps + self.output_zero_point, self.lowest, 127)


register_kernel("CONV_2D", "float-rescale", FloatRescaleConv)
