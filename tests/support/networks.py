"""Small whole networks, and edits of a model's file."""

import numpy as np
from circle_schema.v0_10.circle.Model import ModelT

from support.builder import Builder

HOSTILE_NAMES = "</script><b id=x>", "*/ oops /*", "=1+1", "[red]", "\x1b[31m"


def edited(model, edit):
    """The file after `edit(b)`, where `b` is a Builder that holds its main subgraph."""
    b = Builder()
    b.model = ModelT.InitFromPackedBuf(model)
    b.graph, b.model.metadata = b.model.subgraphs[0], b.model.metadata or []
    edit(b)
    return b.build()


def with_negated_weights(model, operator):
    def negate(b):
        buffer = b.model.buffers[b.graph.tensors[b.graph.operators[operator].inputs[1]].buffer]
        buffer.data = buffer.data.copy()
        buffer.data[:8] = ~buffer.data[:8]

    return edited(model, negate)


def chain(names, width=8):
    """A float input, then a RELU for each further name."""
    b = Builder()
    latest = b.input((1, width), name=names[0])
    for position, name in enumerate(names[1:], 2):
        result = (b.output if position == len(names) else b.tensor)((1, width), name=name)
        b.op("RELU", [latest], [result])
        latest = result
    return b.build()


def branchy(branches=4):
    """Each branch widens and then narrows. The file does all the widening first."""
    b = Builder()
    data = b.input((1, 16))
    wide = [b.tensor((1, 512)) for _ in range(branches)]
    narrow = [b.tensor((1, 4)) for _ in range(branches)]
    for source, result in (*((data, tensor) for tensor in wide), *zip(wide, narrow, strict=True)):
        weights = b.random_constant((result.shape[1], source.shape[1]))
        b.op("FULLY_CONNECTED", [source, weights, None], [result], fused_activation_function=0)
    b.op("CONCATENATION", narrow, [b.output((1, 4 * branches))], axis=1)
    return b.build()


def lstm_network(units=4):
    """TANH, an LSTM, then NEG."""
    b = Builder()
    shape = 1, 2, units
    data, squashed, hidden = b.input(shape), b.tensor(shape), b.tensor(shape)
    b.op("TANH", [data], [squashed])
    weights = [b.constant(b.rng.normal(0, 0.5, (units, units)), "float32") for _ in range(8)]
    biases = [b.constant(np.zeros(units), "float32") for _ in range(4)]
    states = [b.tensor((1, units), is_variable=True) for _ in range(2)]
    inputs = [squashed, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [hidden], fused_activation_function=4)
    b.op("NEG", [hidden], [b.output(shape)])
    return b.build()
