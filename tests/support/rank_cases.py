"""One-operator models of every rank from 0 to 6, since kernels limit ranks without checking."""

from math import prod

import numpy as np

from support.arena_cases import each, ints
from support.builder import Builder

_EXTENTS = (2, 3, 2, 2, 3, 4)
_NUMBERS = ("int8", "int16", "float32")

RANK_CASES = {}
"""{name: a function that gives the model's Builder}"""


def case(*kinds, lowest=0):
    def add(generator):
        for name, type in kinds:
            for rank in range(lowest, len(_EXTENTS) + 1):

                def build(name=name, type=type, rank=rank):
                    builder = Builder()
                    generator(builder, name, type, _EXTENTS[len(_EXTENTS) - rank :])
                    return builder

                RANK_CASES[f"{generator.__name__}-{name}-{type}-{rank}"] = build
        return generator

    return add


def typed(type, scale=0.037, zero_point=-3):
    """The type, with a scale and a zero point if it is quantised."""
    return {"int8": (type, scale, zero_point), "int16": (type, scale / 256)}.get(type, (type,))


def _fixed_output(name, type):
    fixed = {
        "int8": {
            "LOGISTIC": (2**-8, -128),
            "SOFTMAX": (2**-8, -128),
            "TANH": (2**-7, 0),
            "L2_NORMALIZATION": (2**-7, 0),
            "LOG_SOFTMAX": (2**-4, 127),
        },
        "int16": dict.fromkeys(("LOGISTIC", "SOFTMAX", "TANH"), (2**-15, 0)),
    }.get(type, {})
    return (type, *fixed[name]) if name in fixed else typed(type)


@case(
    *each("RELU RELU6 LEAKY_RELU LOGISTIC TANH ABS", *_NUMBERS),
    *each("HARD_SWISH ELU ZEROS_LIKE", "int8", "float32"),
    *each("NEG EXP FLOOR CEIL ROUND SIN SQUARE", "float32"),
    ("LOGICAL_NOT", "bool"),
)
def unary(b, name, type, shape):
    options = {"alpha": 0.2} if name == "LEAKY_RELU" else {}
    b.op(
        name,
        [b.input(shape, *typed(type))],
        [b.output(shape, *_fixed_output(name, type))],
        **options,
    )


@case(
    *each("SOFTMAX", *_NUMBERS), *each("LOG_SOFTMAX L2_NORMALIZATION", "int8", "float32"), lowest=1
)
def normalization(b, name, type, shape):
    options = {"SOFTMAX": {"beta": 1.0}, "L2_NORMALIZATION": {"fused_activation_function": 0}}
    output = b.output(shape, *_fixed_output(name, type))
    b.op(name, [b.input(shape, *typed(type))], [output], **options.get(name, {}))


@case(*each("QUANTIZE DEQUANTIZE CAST", "int8", "int16"))
def conversion(b, name, type, shape):
    integer = (type,) if name == "CAST" else typed(type)
    before, after = (("float32",), integer) if name == "QUANTIZE" else (integer, ("float32",))
    b.op(name, [b.input(shape, *before)], [b.output(shape, *after)])


_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
_BINARY = (
    *each("ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE", *_NUMBERS),
    *each("ADD MUL MAXIMUM", "int32"),
    *each("DIV FLOOR_DIV FLOOR_MOD", "float32"),
    *each("PRELU LESS EQUAL", "int8", "float32"),
    ("LOGICAL_AND", "bool"),
)


def _binary(b, name, type, shape, other):
    scale = {"MUL": 0.11, "SQUARED_DIFFERENCE": 0.5, "MAXIMUM": 0.037, "MINIMUM": 0.037}
    result = ("bool",) if name in ("LESS", "EQUAL") else typed(type, scale.get(name, 0.061))
    options = {"fused_activation_function": 0} if name in _ARITHMETIC else {}
    inputs = [b.input(operand, *typed(type)) for operand in (shape, other)]
    b.op(name, inputs, [b.output(shape, *result)], **options)


@case(*_BINARY)
def same_shapes(b, name, type, shape):
    _binary(b, name, type, shape, shape)


@case(*_BINARY, lowest=1)
def broadcast(b, name, type, shape):
    _binary(b, name, type, shape, tuple(n if i % 2 else 1 for i, n in enumerate(shape)))


@case(*_BINARY, lowest=1)
def with_scalar(b, name, type, shape):
    _binary(b, name, type, shape, ())


@case(*each("SELECT_V2 ADD_N", "int8", "float32"))
def three_inputs(b, name, type, shape):
    kind = typed(type, zero_point=0)
    kinds = [("bool",) if name == "SELECT_V2" else kind, kind, kind]
    b.op(name, [b.input(shape, *kind) for kind in kinds], [b.output(shape, *kind)])


@case(*each("MEAN SUM", *_NUMBERS), *each("REDUCE_MAX ARG_MAX CUMSUM", "int8", "float32"), lowest=1)
def along_last_axis(b, name, type, shape):
    data, axis = b.input(shape, *typed(type, zero_point=0)), ints(b, len(shape) - 1)
    if name == "ARG_MAX":
        b.op(name, [data, axis], [b.output(shape[:-1], "int32")], output_type=2)
    elif name == "CUMSUM":
        b.op(name, [data, axis], [b.output(shape, *typed(type, zero_point=0))], exclusive=False)
    else:
        output = b.output(shape[:-1], *typed(type, zero_point=0))
        b.op(name, [data, axis], [output], keep_dims=False)


@case(
    *each("RESHAPE EXPAND_DIMS SQUEEZE PACK BROADCAST_TO", "int8", "float32"),
)
def new_axis(b, name, type, shape):
    kind = typed(type)
    if name == "SQUEEZE":
        b.op(name, [b.input((1, *shape), *kind)], [b.output(shape, *kind)], squeeze_dims=[0])
        return
    result, arguments, options = {
        "RESHAPE": lambda: ((prod(shape),), [ints(b, prod(shape))], {}),
        "EXPAND_DIMS": lambda: ((1, *shape), [ints(b, 0)], {}),
        "PACK": lambda: ((2, *shape), [b.input(shape, *kind)], {"values_count": 2, "axis": 0}),
        "BROADCAST_TO": lambda: ((2, *shape), [ints(b, 2, *shape)], {}),
    }[name]()
    b.op(name, [b.input(shape, *kind), *arguments], [b.output(result, *kind)], **options)


@case(
    *each("TRANSPOSE PAD CONCATENATION SLICE STRIDED_SLICE", *_NUMBERS),
    *each("MIRROR_PAD GATHER REVERSE_V2", "int8", "float32"),
    lowest=1,
)
def mover(b, name, type, shape):
    kind, rank = typed(type), len(shape)
    padding = [[0, 0]] * (rank - 1) + [[1, 1]]
    padded, sliced = (*shape[:-1], shape[-1] + 2), (*shape[:-1], 2)
    begin = [0] * (rank - 1) + [2]
    result, arguments, options = {
        "TRANSPOSE": lambda: (shape[::-1], [ints(b, *range(rank)[::-1])], {}),
        "PAD": lambda: (padded, [ints(b, *padding)], {}),
        "MIRROR_PAD": lambda: (padded, [ints(b, *padding)], {"mode": 0}),
        "CONCATENATION": lambda: (padded, [b.input(sliced, *kind)], {"axis": rank - 1}),
        "SLICE": lambda: (sliced, [ints(b, *begin), ints(b, *sliced)], {}),
        "STRIDED_SLICE": lambda: (
            sliced,
            [ints(b, *begin), ints(b, *shape), ints(b, *[1] * rank)],
            {"begin_mask": 0},
        ),
        "GATHER": lambda: (sliced, [ints(b, 3, 0)], {"axis": rank - 1}),
        "REVERSE_V2": lambda: (shape, [ints(b, 0)], {}),
    }[name]()
    b.op(name, [b.input(shape, *kind), *arguments], [b.output(result, *kind)], **options)


@case(*each("SPLIT SPLIT_V UNPACK", "int8", "float32"), lowest=1)
def splitter(b, name, type, shape):
    kind, last = typed(type), len(shape) - 1
    data, axis = b.input(shape, *kind), b.constant(last, "int32")
    if name == "UNPACK":
        b.op(name, [data], [b.output(shape[:-1], *kind) for _ in range(4)], num=4, axis=last)
    else:
        inputs = [axis, data] if name == "SPLIT" else [data, ints(b, 2, 2), axis]
        b.op(name, inputs, [b.output((*shape[:-1], 2), *kind) for _ in "ab"], num_splits=2)


@case(*each("FULLY_CONNECTED", *_NUMBERS), lowest=1)
def dense(b, name, type, shape):
    weights = b.random_constant((5, 4), *(("float32",) if type == "float32" else ("int8", 0.004)))
    bias_type = {"int8": "int32", "int16": "int64"}.get(type, type)
    scale = [typed(type)[1] * 0.004] if type != "float32" else []
    inputs = [b.input(shape, *typed(type)), weights, b.constant(np.arange(5), bias_type, *scale)]
    b.op(name, inputs, [b.output((*shape[:-1], 5), *typed(type))], keep_num_dims=True)


@case(*each("BATCH_MATMUL", *_NUMBERS), lowest=2)
def matrix_product(b, name, type, shape):
    inputs = [b.input(operand, *typed(type)) for operand in (shape, (*shape[:-2], 4, 5))]
    b.op(name, inputs, [b.output((*shape[:-1], 5), *typed(type, 0.3))], adj_x=False)
