"""Finding scores that quantisation has left only a few levels."""

from collections.abc import Iterator

from microtwin.interpreter import Cause, Finding, Graph, Trait, Verdict
from microtwin.schema import Op

_FEWEST_LEVELS = 16


def crushed_scores(graph: Graph) -> Iterator[Finding]:
    """Yield each place where values from 0 to 1 are joined to others at a far coarser scale."""
    scores = set()
    for node in graph.all_nodes:
        opcode, outputs = node.operator.opcode, {(node.subgraph, t.index) for t in node.outputs}
        passes_on = opcode == Op.QUANTIZE or node.traits & (Trait.KEEPS_SCALE | Trait.MOVES_DATA)
        are_scores = [(node.subgraph, node.input(i).index) in scores for i in node.data_positions]
        if opcode in (Op.LOGISTIC, Op.SOFTMAX) or (passes_on and are_scores and all(are_scores)):
            scores |= outputs
        elif passes_on and any(are_scores) and node.outputs and node.output.type != "float32":
            scale = found.scale if (found := node.output.quantization) else 0
            if scale * _FEWEST_LEVELS > 1:
                yield Finding(
                    Verdict.TFLM_MISBEHAVES,
                    Cause.OPTIONS,
                    node.location(node.output),
                    f"joins scores from 0 to 1 to other values, such as boxes, at a scale of "
                    f"{scale:.2g}, so that the scores come in steps of that size",
                    "Make the scores an output of their own, or divide the boxes by the image's "
                    "size before they are joined, and convert again",
                    "it does no harm if the scores need no finer steps",
                    "crushed-scores",
                    reproduced=True,
                )
