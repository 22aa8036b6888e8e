"""Making the file smaller by leaving out what no firmware reads."""

from dataclasses import replace

from microtwin.passes.planning.levels import ASSUMPTIONS
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import ABSENT, Editor, Model, Op, Subgraph, SubgraphEditor, is_per_channel
from microtwin.static_alloc import OFFLINE_PLAN

# TFLM reads the first two, and `check` needs the third to judge the plan.
_KEPT_METADATA = (OFFLINE_PLAN, "COMPRESSION_METADATA", ASSUMPTIONS)


def strip(model: Model) -> Rewrite:
    """Drop unused tensors, inner names, min and max, the description and unread metadata.

    So go the scales of convolutions' biases. Signatures stay, as do the names of inputs and
    outputs. Equal buffers are stored once.
    """
    editor = Editor(model)
    editor.metadata = {k: v for k, v in model.metadata.items() if k in _KEPT_METADATA}
    encoded = any(t.encoding for subgraph in model.subgraphs for t in subgraph.tensors)
    for subgraph in editor.subgraphs:
        _strip_tensors(subgraph, model, renumber_buffers=not encoded)
    new, origins = editor.finish(prune=True)
    if not encoded:
        # Without the old buffers and root, the writer numbers buffers anew by their content.
        new = replace(new, buffers=(), outside=frozenset(), stored_at=0, description="")
    dropped = sum(len(s.tensors) for s in model.subgraphs) - sum(map(len, origins.tensors))
    changes = [
        Change("strip-names", "dropped inner names, min and max, and convolutions' bias scales")
    ]
    if dropped:
        changes.append(Change("strip-tensors", f"dropped {dropped} unused tensors"))
    if unread := [name for name in model.metadata if name not in _KEPT_METADATA]:
        changes.append(Change("strip-metadata", f"dropped the metadata {', '.join(unread)}"))
    return Rewrite(new, origins, tuple(changes))


def _strip_tensors(subgraph: SubgraphEditor, model: Model, renumber_buffers: bool) -> None:
    index = subgraph.old.index
    is_entry = index == 0 or any(signature.subgraph == index for signature in model.signatures)
    named = {*subgraph.inputs, *subgraph.outputs} if is_entry else set()
    subgraph.name = ""
    unscaled = _convolution_biases(subgraph.old)
    for tensor in subgraph.old.tensors:
        subgraph.update(
            tensor,
            name=tensor.name if tensor.index in named else "",
            quantization=None if tensor.index in unscaled else tensor.quantization,
            buffer=0 if renumber_buffers else tensor.buffer,
            stored_at=tensor.stored_at if tensor.encoding else 0,
        )


def _convolution_biases(subgraph: Subgraph) -> set[int]:
    """Those with a scale per channel, which a kernel works out from the input and the weights."""
    biases: set[int] = set()
    others = {*subgraph.inputs, *subgraph.outputs}
    for op in subgraph.operators:
        is_convolution = op.opcode in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
        biases.update(op.inputs[2:] if is_convolution else ())
        others.update(op.inputs[:2] if is_convolution else op.inputs)
    tensors = (subgraph.tensors[index] for index in biases - others - {ABSENT})
    return {t.index for t in tensors if is_per_channel(t)}
