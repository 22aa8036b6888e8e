"""Small models for the arena rules that no model in ../shared exercises."""

import numpy as np

from support.builder import Builder

CASES = {}
"""{name: a function that gives the model's bytes}"""


def case(*kinds):
    def add(generator):
        for kind in kinds:
            words = kind if isinstance(kind, tuple) else (kind,)

            def build(words=words):
                builder = Builder()
                generator(builder, *words)
                return builder.build()

            CASES["-".join((generator.__name__, *map(str, words)))] = build
        return generator

    return add


def typed(type):
    return (type, 0.25) if type in ("int8", "int16") else (type,)


def ints(b, *values):
    return b.constant(np.array(values), "int32")


def each(names, *types):
    return [(name, type) for name in names.split() for type in types]


@case(
    *each("CEIL FLOOR ROUND COS SIN LOG SQRT SQUARE EXP RSQRT ZEROS_LIKE NEG", "float32"),
    *each("RSQRT ZEROS_LIKE", "int8"),
    ("LOGICAL_NOT", "bool"),
)
def unary(b, name, type):
    b.op(name, [b.input((2, 3), *typed(type))], [b.output((2, 3), *typed(type))])


@case(
    *each("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", "int8"),
    *each("LOGICAL_AND LOGICAL_OR", "bool"),
)
def predicate(b, name, type):
    b.op(name, [b.input((2, 3), *typed(type)) for _ in "ab"], [b.output((2, 3), "bool")])


@case(*each("FLOOR_DIV FLOOR_MOD", "float32"), *each("DIV ADD_N", "int8", "float32"))
def binary(b, name, type):
    inputs = [b.input((2, 3), *typed(type)) for _ in range(5 if name == "ADD_N" else 2)]
    b.op(name, inputs, [b.output((2, 3), *typed(type))])


@case(*each("MEAN SUM REDUCE_MIN", "int8"), ("REDUCE_ALL", "bool"))
def reduction(b, name, type):
    data = b.input((2, 3, 4), *typed(type))
    b.op(name, [data, ints(b, 1)], [b.output((2, 4), *typed(type))], keep_dims=False)


@case("int8", "float32")
def cumsum(b, type):
    data, axis = b.input((2, 3), *typed(type)), b.constant(1, "int32")
    b.op("CUMSUM", [data, axis], [b.output((2, 3), *typed(type))], exclusive=True)


@case(())
def arg_min(b):
    b.op("ARG_MIN", [b.input((2, 3)), ints(b, 1)], [b.output((2,), "int32")], output_type=2)


@case(())
def l2_pool(b):
    options = {"padding": 1, "stride_w": 1, "stride_h": 1, "filter_width": 2, "filter_height": 2}
    b.op("L2_POOL_2D", [b.input((1, 3, 3, 2))], [b.output((1, 2, 2, 2))], **options)


@case(
    *[
        "BATCH_TO_SPACE_ND",
        "SPACE_TO_BATCH_ND",
        "DEPTH_TO_SPACE",
        "BROADCAST_TO",
        "GATHER_ND",
        "PADV2",
    ],
    *["REVERSE_V2", "RESHAPE", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE"],
)
def mover(b, name):
    kind = typed("int8")
    shape, arguments, options = {
        "BATCH_TO_SPACE_ND": lambda: ((1, 4, 4, 4), [ints(b, 2, 2), ints(b, [0, 0], [0, 0])], {}),
        "SPACE_TO_BATCH_ND": lambda: ((16, 1, 1, 4), [ints(b, 2, 2), ints(b, [0, 0], [0, 0])], {}),
        "DEPTH_TO_SPACE": lambda: ((4, 4, 4, 1), [], {"block_size": 2}),
        "BROADCAST_TO": lambda: ((2, 4, 2, 2, 4), [ints(b, 2, 4, 2, 2, 4)], {}),
        "GATHER_ND": lambda: ((2, 2, 2, 4), [ints(b, [0], [3])], {}),
        "PADV2": lambda: (
            (4, 3, 2, 4),
            [ints(b, [0, 0], [1, 0], [0, 0], [0, 0]), b.constant([3], *kind)],
            {},
        ),
        "REVERSE_V2": lambda: ((4, 2, 2, 4), [ints(b, 1)], {}),
        "RESHAPE": lambda: ((-1, 8), [ints(b, -1, 8)], {}),
        "EMBEDDING_LOOKUP": lambda: ((2, 2, 2, 4), [ints(b, 0, 3)], {}),
        "DYNAMIC_UPDATE_SLICE": lambda: (
            (4, 2, 2, 4),
            [b.input((1, 1, 1, 4), *kind), ints(b, 0, 1, 0, 0)],
            {},
        ),
    }[name]()
    inputs = [b.input((4, 2, 2, 4), *kind), *arguments]
    result = (b.tensor if name == "RESHAPE" else b.output)(shape, *kind)
    b.op(name, inputs[::-1] if name == "EMBEDDING_LOOKUP" else inputs, [result], **options)


@case(())
def fill(b):
    b.op("FILL", [ints(b, 2, 3), b.input(())], [b.output((2, 3))])


@case(())
def broadcast_args(b):
    b.op("BROADCAST_ARGS", [ints(b, 2, 1), ints(b, 3)], [b.output((2,), "int32")])


@case(())
def select(b):
    inputs = [b.input((2, 3), "bool"), *(b.input((2, 3), *typed("int8")) for _ in "xy")]
    b.op("SELECT_V2", inputs, [b.output((2, 3), *typed("int8"))])


@case(())
def branch(b):
    for _ in range(2):
        arm = b.subgraph()
        arm.op("NEG", [arm.input((5,))], [arm.output((5,))])
    inputs = [b.input((1,), "bool"), b.input((5,))]
    b.op("IF", inputs, [b.output((5,))], then_subgraph_index=1, else_subgraph_index=2)


@case(())
def loop(b):
    test, body = b.subgraph(), b.subgraph()
    test.op("LESS", [test.input((1,)), test.constant([3], "float32")], [test.output((1,), "bool")])
    body.op("ADD", [body.input((1,)), body.constant([1], "float32")], [body.output((1,))])
    b.op("WHILE", [b.input((1,))], [b.output((1,))], cond_subgraph_index=1, body_subgraph_index=2)


@case(
    *(("CONV_2D", "int8", "int4", "int32", taps) for taps in (1, 3)),
    *(("DEPTHWISE_CONV_2D", "int8", "int4", "int32", taps) for taps in (1, 3)),
    ("CONV_2D", "int16", "int8", "int32", 3),
    ("CONV_2D", "int16", "int8", "none", 1),
    ("TRANSPOSE_CONV", "int16", "int8", "int16", 3),
    ("TRANSPOSE_CONV", "int8", "int8", "none", 3),
)
def convolution(b, name, type, weight_type, bias_type, taps):
    depthwise, depth = name == "DEPTHWISE_CONV_2D", 37
    data = b.input((1, 2, 2, depth), *typed(type))
    shape = (1 if depthwise else depth, taps, taps, depth)
    scales = np.full(depth, 0.01)
    weights = b.random_constant(shape, weight_type, scales, 0, 3 if depthwise else 0)
    bias = [] if bias_type == "none" else [b.constant([1] * depth, bias_type, scales / 4)]
    inputs = [ints(b, *data.shape), weights, data] if name == "TRANSPOSE_CONV" else [data, weights]
    options = {"stride_w": 1, "stride_h": 1} | ({"depth_multiplier": 1} if depthwise else {})
    b.op(name, inputs + bias, [b.output(data.shape, *typed(type))], **options)


@case(("int4", 1), ("int8", 1), ("int8", 41), ("int8", 42), ("int8", 43), ("int8", 44))
def fully_connected(b, weight_type, scale_count):
    units = max(scale_count, 3)
    weights = b.random_constant((units, 8), weight_type, np.full(scale_count, 0.01))
    data, result = b.input((1, 2, 8), *typed("int8")), b.output((1, 2, units), *typed("int8"))
    b.op("FULLY_CONNECTED", [data, weights, None], [result], keep_num_dims=True)


@case("int8", "int16")
def lstm(b, type):
    units, bias_type = 5, "int32" if type == "int8" else "int64"
    weights = [b.random_constant((units, n), "int8", 0.01) for n in [3] * 4 + [units] * 4]
    biases = [b.constant([1] * units, bias_type, 0.0025) for _ in range(4)]
    hidden = (type, 2.0**-7 if type == "int8" else 2.0**-15)
    state = [b.tensor((1, units), *kind, is_variable=True) for kind in (hidden, ("int16", 2**-11))]
    inputs = [b.input((1, 2, 3), *typed(type)), *weights, *[None] * 3, *biases, None, None]
    inputs += [*state, *[None] * 4]
    outputs = [b.output((1, 2, units), *hidden)]
    b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, fused_activation_function=4)


@case(())
def circular_buffer(b):
    data, result = b.input((1, 1, 1, 4), *typed("int8")), b.output((1, 5, 1, 4), *typed("int8"))
    b.custom("CIRCULAR_BUFFER", [data], [result], cycles_max=1)


@case(())
def detection(b):
    inputs = [b.input((1, 6, 4)), b.input((1, 6, 3)), b.constant(np.ones((6, 4)), "float32")]
    outputs = [b.output(shape) for shape in ((1, 3, 4), (1, 3), (1, 3), (1,))]
    limits = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    thresholds = {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    b.custom("TFLite_Detection_PostProcess", inputs, outputs, **limits, **scales, **thresholds)


@case(("lookup", 1), ("lookup", 3), ("pruning", 1), ("huffman", 1))
def decode(b, scheme, count):
    header = np.zeros(16, np.uint8)
    header[[0, 1, 4]] = ["lookup", "huffman", "pruning"].index(scheme), 1, 1
    encoded, table, quantization = [0b10101010], [1, 2, 3, 4], (0.5,)
    if scheme == "lookup":
        header[5:7] = 1, 2
    elif scheme == "pruning":
        quantization = ([0.5, 0.25], [1, 2])
    else:
        header[5] = 0
        encoded, table = [0, 0, 0, 0, 0, 0, 0, 0], np.array([0x8801, 0x8802], "<u2").view(np.uint8)
    inputs = []
    for _ in range(count):
        inputs += [b.constant(encoded, "uint8"), b.constant([*header, *table], "uint8")]
    b.custom("TFLM_DECODE", inputs, [b.output((2, 4), "int8", *quantization) for _ in range(count)])


_SIGNAL_TYPES = {"float32": 0, "int32": 2, "int16": 7}


@case(*each("SignalRfft SignalIrfft", *_SIGNAL_TYPES))
def fourier(b, name, type):
    samples, spectrum = (2, 32), (2, 34)
    before, after = (samples, spectrum) if name == "SignalRfft" else (spectrum, samples)
    attributes = {"T": _SIGNAL_TYPES[type], "fft_length": 32}
    b.custom(name, [b.input(before, type)], [b.output(after, type)], **attributes)


@case("int16", "float32")
def overlap_add(b, type):
    attributes = {"T": _SIGNAL_TYPES[type], "frame_step": 2}
    b.custom("SignalOverlapAdd", [b.input((3, 2, 5), type)], [b.output((3, 4), type)], **attributes)


@case(())
def delay(b):
    b.custom("SignalDelay", [b.input((3, 5), "int16")], [b.output((3, 5), "int16")], delay_length=6)


@case(())
def framer(b):
    outputs = [b.output((3, 2, 7), "int16"), b.output((), "bool")]
    attributes = {"frame_size": 7, "frame_step": 3, "prefill": True}
    b.custom("SignalFramer", [b.input((3, 6), "int16")], outputs, **attributes)


@case(())
def stacker(b):
    outputs = [b.output((20,), "int16"), b.output((), "bool")]
    context = {"stacker_left_context": 1, "stacker_right_context": 2, "stacker_step": 1}
    b.custom("SignalStacker", [b.input((5,), "int16")], outputs, num_channels=5, **context)
