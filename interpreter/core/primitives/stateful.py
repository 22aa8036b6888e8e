"""The primitives that keep state, call subgraphs or detect objects.

An array that is called state belongs to the graph's `State`, and starts with its initial values.
"""

from dataclasses import dataclass

from microtwin.interpreter.core.fixed_point import Multiplier, Requantization
from microtwin.interpreter.core.primitives.expression import Expr
from microtwin.interpreter.core.primitives.formulas import Primitive
from microtwin.interpreter.core.primitives.windows import WeightedSum
from microtwin.schema import Array


class ReadVariable(Primitive):
    """Copies a resource variable to the output."""

    handle: int | None
    """A key of `State.resources`, or None if the first input gives it at run time."""


class AssignVariable(Primitive):
    """Copies the second input to a resource variable."""

    handle: int | None


class CallSubgraph(Primitive):
    subgraph: int


class CallOnce(Primitive):
    subgraph: int
    called: Array
    """State: whether the subgraph has run since the last reset."""


class If(Primitive):
    then_subgraph: int
    else_subgraph: int


class While(Primitive):
    condition: int
    body: int


class CircularBuffer(Primitive):
    """Gives its latest inputs along axis 1, oldest first.

    The run then ends early unless it is the last of a period, and the model's outputs that it did
    not reach keep their latest values, at first zeros.
    """

    period: int
    history: Array | None
    """State, or None if the output is a variable and holds the history itself."""
    runs: Array
    """State: the number of runs so far."""


@dataclass(frozen=True, slots=True, eq=False)
class IntegerCell:
    """One step of an integer LSTM. Each gate's sum is int16 Q3.12, and its activation Q0.15.

    cell = clamp(forget(forget gate * cell) + admit(input gate * cell gate)), where both parts are
    saturated to int16 first.
    """

    gate: Expr
    """The int16 logistic of an int16 sum."""
    candidate: Expr
    """The int16 tanh of the cell gate's sum."""
    squash: Expr
    """The int16 tanh of the cell."""
    forget: Multiplier
    admit: Multiplier
    low: int
    high: int
    hidden: Requantization
    """From output gate * squash(cell) to the hidden state."""


@dataclass(frozen=True, slots=True, eq=False)
class FloatCell:
    gate: Expr
    """The logistic."""
    activation: Expr
    """The activation of the cell gate and of the cell."""
    clip: float
    """The bound of the cell's magnitude, or infinity."""
    coupled: bool
    """Whether the input gate is absent, and is 1 - forget gate."""
    peepholes: dict[int, tuple[int, float]]
    """By gate: the position of its peephole weights, and their scale."""
    normalized: bool
    projection: WeightedSum | None
    projection_clip: float

    @property
    def is_plain(self) -> bool:
        return not (self.coupled or self.peepholes or self.normalized or self.projection)


class Lstm(Primitive):
    """The gates are stacked, so that a step is one sum of the input and one of the hidden state."""

    # Positions among the inputs. Each group starts with the input gate's.
    INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES = ((1, 2, 3, 4), (5, 6, 7, 8), (12, 13, 14, 15))
    PEEPHOLES, NORMS = (9, 10, 11), (20, 21, 22, 23)
    PROJECTION, PROJECTION_BIAS, HIDDEN, CELL = 16, 17, 18, 19
    INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(4)

    input: WeightedSum
    """The gates' sums over the input, with their biases. Integers saturate to int16."""
    recurrent: WeightedSum
    """The same over the hidden state, with no bias."""
    cell: IntegerCell | FloatCell
    time_major: bool


class Gru(Primitive):
    """Circle's float GRU. It keeps no state: each run starts from its last input.

    The inputs are data, weights, bias, recurrent weights, recurrent bias and the initial state.
    The rows of the weights are the update gate's, the reset gate's and the candidate's.
    """

    input: WeightedSum
    recurrent: WeightedSum
    gate: Expr
    activation: Expr
    time_major: bool
    return_sequences: bool


class Svdf(Primitive):
    """Each filter keeps its latest responses to the input, and each unit weighs them over time."""

    FEATURE, TIME, BIAS, STATE = 1, 2, 3, 4

    feature: WeightedSum
    """From the input to one new entry for each filter, still without the state's zero point."""
    time: WeightedSum
    """From the state to the output. Its weights are [units, rank * memory]."""
    units: int
    memory: int
    activation: Expr | None
    """What follows a float32 sum."""


class DetectionPostProcess(Primitive):
    """An SSD's box decoding and non-maximum suppression, from encodings, scores and anchors.

    It gives boxes as (top, left, bottom, right), their classes, their scores and their count. Slots
    beyond the count are 0, also where TFLM leaves them as they were.
    """

    quantizations: tuple[tuple[float, int] | None, ...]
    """The scale and zero point of each input that is not float32."""
    classes: int
    """They are the scores' last columns. One more before them is the background."""
    detections: int
    by_class: bool
    """Whether each class is suppressed apart. Otherwise a box competes with its best score."""
    slots_per_box: int
    per_class: int
    """The most detections of one class."""
    lowest_score: float
    highest_overlap: float
    divisors: Array
    """The float64 divisors of the encoded y, x, height and width."""
