"""Seeded networks that branch and join, made of the layers that can run in stripes."""

import numpy as np

from support.builder import Builder


class _Network:
    def __init__(self, seed, size=None, depths=(1, 3, 4, 8)):
        self.b = b = Builder(seed)
        self.type = b.choice("int8", "int8", "int8", "float32", "int16")
        sizes = (b.integer(20, 44), b.integer(12, 24)), (1, b.integer(200, 400)), (32, 16)
        size = size or b.choice(*sizes)
        self.tensors = [b.input((1, *size, b.choice(*depths)), self.type, *self.quantization())]
        self.read = set()

    def quantization(self):
        """Near enough to each other that no layer saturates."""
        b = self.b
        if self.type == "float32":
            return ()
        return (b.scale(0.04, 0.06), b.integer(-20, 20)) if self.type == "int8" else (2e-4, 0)

    def tensor(self, shape, like=None):
        """It has the quantisation of `like`, or its own."""
        kept = like and like.scale and (like.scale, like.zero_point)
        self.tensors.append(self.b.tensor(shape, self.type, *(kept or self.quantization())))
        return self.tensors[-1]

    def add(self, name, inputs, shape, like=None, **options):
        output = self.tensor(shape, like)
        self.b.op(name, inputs, [output], **options)
        self.read |= {tensor.index for tensor in inputs}
        return output

    def weights(self, source, shape, axis):
        b, channels = self.b, shape[axis]
        spread = (np.prod(shape) / channels) ** -0.5
        if self.type == "float32":
            sizes = shape, channels
            return [b.constant(b.rng.normal(0, spread, size), "float32") for size in sizes]
        scales = b.rng.uniform(0.8, 1.2, channels) * spread / 75
        kind = "int32" if self.type == "int8" else "int64"
        bias = b.constant(b.rng.integers(-300, 300, channels), kind, scales * source.scale)
        return [b.random_constant(shape, "int8", scales, axis=axis), bias]

    def window(self, x, dilated, same=None):
        """The taps, the output's height and width, and the options."""
        b, extents = self.b, x.shape[1:3]
        taps = [min(b.choice(1, 2, 3, 3, 3, 5), extent) for extent in extents]
        stride = 1 if same else b.choice(1, 1, 1, 2, 2, 3)
        dilation = b.choice(1, 1, 1, 2) if dilated and min(extents) > 9 else 1
        valid = not same and b.choice(False, False, True) if same is not False else True
        reaches = [(tap - 1) * dilation * valid for tap in taps]
        size = [
            -((reach - extent) // stride) for reach, extent in zip(reaches, extents, strict=True)
        ]
        options = {"padding": int(valid), "stride_h": stride, "stride_w": stride}
        if dilated:
            options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        return taps, size, options

    def conv(self, x, channels=None, same=None):
        taps, size, options = self.window(x, True, same)
        channels = channels or self.b.choice(4, 6, 16, 32)
        inputs = [x, *self.weights(x, (channels, *taps, x.shape[3]), 0)]
        return self.add("CONV_2D", inputs, (1, *size, channels), **options)

    def depthwise(self, x, same=None):
        taps, size, options = self.window(x, True, same)
        copies = 8 if x.shape[3] == 1 else 1
        channels = x.shape[3] * copies
        inputs = [x, *self.weights(x, (1, *taps, channels), 3)]
        shape = 1, *size, channels
        return self.add("DEPTHWISE_CONV_2D", inputs, shape, depth_multiplier=copies, **options)

    def pool(self, x):
        (rows, columns), size, options = self.window(x, False)
        name, shape = self.b.choice("MAX_POOL_2D", "AVERAGE_POOL_2D"), (1, *size, x.shape[3])
        return self.add(name, [x], shape, x, filter_height=rows, filter_width=columns, **options)

    def padded(self, x):
        b = self.b
        pair = b.choice((1, 1), (1, 1), (0, 1), (2, 2))
        margins = np.array([(0, 0), pair if x.shape[1] > 1 else (0, 0), pair, (0, 0)])
        wide = self.add("PAD", [x, b.constant(margins, "int32")], x.shape + margins.sum(1), x)
        return b.choice(self.conv, self.depthwise)(wide, same=False) if b.integer(0, 3) else wide

    def residual(self, x):
        inner = self.depthwise(self.conv(x, 24, same=True), same=True)
        return self.add("ADD", [x, self.conv(inner, x.shape[3], same=True)], x.shape)

    def gated(self, x):
        gate = self.b.random_constant(
            x.shape[self.b.choice(1, 3) :], self.type, *self.quantization()
        )
        return self.add("MUL", [x, self.add("ADD", [x, gate], x.shape)], x.shape)

    def skip(self, x):
        """Joins it with an earlier tensor of its size."""
        other = self.b.choice(*(t for t in self.tensors if t.shape[:3] == x.shape[:3]))
        taps, options = (x.shape[3], 1, 1, other.shape[3]), {"stride_h": 1, "stride_w": 1}
        other = self.add("CONV_2D", [other, *self.weights(other, taps, 0)], x.shape, x, **options)
        return self.add("CONCATENATION", [x, other], (*x.shape[:3], 2 * x.shape[3]), x, axis=3)

    def upsampled(self, x):
        while x.shape[1] * x.shape[2] > 300:
            x = self.pool(x)
        b, (_, height, width, depth) = self.b, x.shape
        shape = 1, 2 * height, 2 * width, depth
        kind = b.choice("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR", "TRANSPOSE_CONV")
        if kind == "TRANSPOSE_CONV" and self.type != "int16":
            weights, bias = self.weights(x, (depth, *[b.integer(2, 5)] * 2, depth), 0)
            inputs = [b.constant(shape, "int32"), weights, x, bias]
            return self.add(kind, inputs, shape, stride_h=2, stride_w=2)
        kind = "RESIZE_NEAREST_NEIGHBOR" if self.type == "int16" else kind
        inputs = [x, b.constant(shape[1:3], "int32")]
        return self.add(kind, inputs, shape, x, half_pixel_centers=b.choice(False, True))

    def dense(self, x):
        """Through a view with one row for each of its rows."""
        b, (_, height, width, depth) = self.b, x.shape
        if self.type == "int16":
            return self.conv(x)
        inputs = [x, *self.weights(x, (16, depth), 0)]
        wide = self.add("FULLY_CONNECTED", inputs, (1, height, width, 16), keep_num_dims=True)
        shape = 1, height, width * 2, 8
        return self.add("RESHAPE", [wide, b.constant(shape, "int32")], shape, wide)

    def halved(self, x):
        """Half of its channels pass by, as in ShuffleNet."""
        b, x = self.b, self.conv(x, 16)
        shape, kind = (*x.shape[:3], 8), self.b.choice("SPLIT", "SLICE", "STRIDED_SLICE")
        if kind == "SPLIT":
            halves = [self.tensor(shape, x) for _ in range(2)]
            b.op(kind, [b.constant(3, "int32"), x], halves, num_splits=2)
            self.read.add(x.index)
        else:
            halves = []
            for at in (0, 8):
                ends = [shape] if kind == "SLICE" else [(*shape[:3], at + 8), (1, 1, 1, 1)]
                settings = [b.constant(values, "int32") for values in ((0, 0, 0, at), *ends)]
                halves.append(self.add(kind, [x, *settings], shape, x))
        return self.add("ADD", [halves[0], self.depthwise(halves[1], same=True)], shape)

    def channels_first(self, x):
        """As from PyTorch, or else with the picture on its side."""
        b = self.b
        if b.integer(0, 1):
            x = self.transposed(x, (0, 3, 1, 2))
            shift = b.random_constant((x.shape[1], 1, 1), self.type, *self.quantization())
            shifted = self.add("ADD", [x, shift], x.shape, x)
            x = self.add(
                "CONCATENATION", [x, shifted], (1, 2 * x.shape[1], *x.shape[2:]), x, axis=1
            )
            return self.conv(self.transposed(x, (0, 2, 3, 1)))
        return self.conv(self.transposed(x, (0, 2, 1, 3)))

    def transposed(self, x, order):
        inputs = [x, self.b.constant(order, "int32")]
        return self.add("TRANSPOSE", inputs, [x.shape[axis] for axis in order], x)

    def measured(self, x):
        """A RESHAPE to the shape that it has, as for an open batch size."""
        shape = self.b.tensor((4,), "int32")
        self.b.op("SHAPE", [x], [shape], out_type=2)
        return self.conv(self.add("RESHAPE", [x, shape], x.shape, x))


def branching_network(seed):
    """The file, and the inputs of two runs."""
    net = _Network(seed)
    b, x = net.b, net.conv(net.tensors[0])
    blocks = net.conv, net.depthwise, net.pool, net.padded, net.padded, net.residual, net.gated
    blocks += net.skip, net.upsampled, net.dense, net.halved, net.channels_first, net.measured
    for _ in range(b.integer(2, 5)):
        x = b.choice(*blocks)(b.choice(x, x, x, x, b.choice(*net.tensors)))
    for end in [tensor for tensor in net.tensors if tensor.index not in net.read]:
        b.graph.outputs.append(net.conv(end, 2).index)
    return b.build(), [b.sample(), b.sample()]


def narrow_network(seed):
    """A chain with so few channels that calls and loops cost as much as the products."""
    net = _Network(seed, depths=(1, 2))
    b, x = net.b, net.tensors[0]
    for _ in range(3):
        x = net.conv(x, b.integer(1, 5))
    b.graph.outputs.append(x.index)
    return b.build()


def dense_network(seed):
    """Three small dense layers, as for a few sensors."""
    net = _Network(seed, size=(1, 1), depths=(1, 3, 6, 20))
    b, x = net.b, net.tensors[0]
    for channels in (b.integer(4, 33), b.integer(4, 33), b.integer(1, 6)):
        inputs = [x, *net.weights(x, (channels, x.shape[-1]), 0)]
        x = net.add("FULLY_CONNECTED", inputs, (1, channels), fused_activation_function=1)
    b.graph.outputs.append(x.index)
    return b.build()


def temporal_network(seed):
    """Separable convolutions along the rows of an image of width 1, as in a wake-word model."""
    net = _Network(seed, size=(30, 1), depths=(8, 20, 40))
    b, x = net.b, net.tensors[0]
    for _ in range(2):
        x = net.conv(net.depthwise(x), b.integer(8, 40))
    b.graph.outputs.append(x.index)
    return b.build()


def resizing_network(seed):
    """A pool and a bilinear resizing, as in a segmenter."""
    net = _Network(seed, size=(12, 10), depths=(3, 8, 20))
    b, x = net.b, net.tensors[0]
    if net.type != "int16":
        shape = 1, b.integer(13, 30), b.integer(11, 30), x.shape[3]
        x = net.add("RESIZE_BILINEAR", [x, b.constant(shape[1:3], "int32")], shape, x)
    b.graph.outputs.append(net.pool(x).index)
    return b.build()


def attention_network(seed):
    """The two products of computed matrices in an attention layer."""
    net = _Network(seed, size=(2, 4 + 3 * seed), depths=(4, 10, 24))
    x = net.tensors[0]
    scores = net.add("BATCH_MATMUL", [x, x], (*x.shape[:3], x.shape[2]), adj_y=True)
    net.b.graph.outputs.append(net.add("BATCH_MATMUL", [scores, x], x.shape).index)
    return net.b.build()
