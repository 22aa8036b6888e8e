"""From a float16, hybrid or looping model to a flat graph of plain float operators."""

from microtwin.devices import device_findings, pinned_device
from microtwin.interpreter import Finding, Graph, Verdict, unsupported_model
from microtwin.passes.builder import graph_like
from microtwin.passes.repair import allowed_repairs, repair_model
from microtwin.passes.rewrite import Rewrite
from microtwin.passes.simplify.sweeps import simplify_model
from microtwin.passes.verification import written
from microtwin.schema import Op


def prepare_float_graph(graph: Graph) -> tuple[Graph, Rewrite]:
    """Return the graph to quantise, and the rewrite that led to it."""
    device, limits = pinned_device(), graph.limits

    def examine(graph: Graph) -> list[Finding]:  # An 8-bit GELU becomes one table later.
        return [f for f in device_findings(graph, device) if f.location.opcode != Op.GELU.name]

    rewrite = Rewrite.unchanged(graph.stored_model)
    for _ in range(2):  # Unrolling a loop brings its body's shapes within reach of the repairs.
        stage = repair_model(graph, device, examine, allowed_repairs(True, ["float"]))[-1]
        rewrite = rewrite.followed_by(stage.total)
        rewrite = rewrite.then(lambda model: simplify_model(model, unroll=True, limits=limits))
        graph = graph_like(graph, written(rewrite.model, limits))
    if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
        raise unsupported_model(graph.model.source, unsupported)
    for node in graph.all_nodes:
        if node.operator.opcode in (Op.IF, Op.WHILE):
            fix = "Convert with `unroll=True`, or quantise it in the converter"
            raise node.error("is control flow that cannot be unrolled, nor quantised here", fix=fix)
    return graph, rewrite
