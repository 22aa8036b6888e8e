"""Making the file smaller by leaving out what no firmware reads."""

from dataclasses import replace

from microtwin.passes.planning.levels import ASSUMPTIONS
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import Editor, Model, SubgraphEditor
from microtwin.static_alloc import OFFLINE_PLAN

# TFLM reads the first two, and `check` needs the third to judge the plan.
_KEPT_METADATA = (OFFLINE_PLAN, "COMPRESSION_METADATA", ASSUMPTIONS)


def strip(model: Model) -> Rewrite:
    """Drop unused tensors, inner names, min and max, the description and unread metadata.

    Signatures stay, as do the names of inputs and outputs. So do the scales of biases, which TFLM
    ignores but LiteRT reads. Equal buffers are stored once.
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
    changes = [Change("strip-names", "dropped inner names, min and max")]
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
    for tensor in subgraph.old.tensors:
        subgraph.update(
            tensor,
            name=tensor.name if tensor.index in named else "",
            buffer=0 if renumber_buffers else tensor.buffer,
            stored_at=tensor.stored_at if tensor.encoding else 0,
        )
