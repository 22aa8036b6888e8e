"""What keeps a split model from being smaller still."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.passes.rewrite import Rewrite
from microtwin.passes.splitting.splitter import Splitter
from microtwin.schema import Editor, Model, Op, Operator, Quantization
from microtwin.static_alloc import ScratchKey

_MOST = 0.8
"""Of the head."""
_NOTICEABLE = 0.98


@dataclass(frozen=True, slots=True)
class Bottleneck:
    """What bounds the arena of a split model."""

    kind: Literal["input", "output", "operator", "scratch", "extra-work", "tail", "stripes"]
    message: str


def find_bottleneck(splitter: Splitter) -> Bottleneck:
    best = splitter.best
    network, arena = best.network, best.planned.arena
    tail = Bottleneck("tail", f"the tail of {arena.tail:,} bytes, which each added layer grows")
    if arena.tail >= 2 * arena.head:
        return tail
    if network.borders[0] >= _MOST * arena.head:
        message = f"the input's {network.borders[0]:,} bytes, which are whole when a run starts"
        return Bottleneck("input", message)
    if network.borders[-1] >= _MOST * arena.head:
        return Bottleneck("output", f"the {network.borders[-1]:,} bytes that outlast a run")
    regions = [option.explorer.region for option in best.options]
    rewritten = {layer for region in regions for layer in region.layers}
    for layer, load in zip(network.layers, network.loads, strict=True):
        if not (layer.has_stripes or layer in rewritten) and load >= _NOTICEABLE * arena.head:
            where = splitter.base.trace(layer.node.location())
            message = f"operator {where.operator} ({where.opcode}), which cannot run in stripes"
            return Bottleneck("operator", message)
    scratch = max((b.size for b in arena.plan.buffers if isinstance(b.key, ScratchKey)), default=0)
    if 2 * scratch >= arena.head:
        return Bottleneck("scratch", f"a kernel's scratch buffer of {scratch:,} bytes")
    if splitter.gain_without_limit() < _NOTICEABLE:
        return Bottleneck("extra-work", "the limit on added work: raise --extra-work")
    if arena.tail >= arena.head:
        return tail
    return Bottleneck("stripes", "its pieces: smaller ones would add more tail than they save")


def with_int8_inputs(model: Model) -> Rewrite | None:
    """For measuring only: the model if it took int8 for float32. None if it takes no float32."""
    editor, main = Editor(model), model.main
    floats = [main.tensors[i] for i in main.inputs if main.tensors[i].type == "float32"]
    editor.signatures = []
    widened: dict[Operator, list[tuple[int, int]]] = {}
    for tensor in floats:
        readers = [op for op in main.operators if tensor.index in op.inputs]
        if not readers:
            continue
        if len(readers) == 1 and readers[0].opcode == Op.QUANTIZE:
            editor.main.remove(readers[0])
            narrow = readers[0].outputs[0]
        else:
            scale = Quantization(np.ones(1, np.float32), np.zeros(1, np.int64))
            narrow = editor.main.tensor(tensor, type="int8", quantization=scale).index
            widened.setdefault(readers[0], []).append((narrow, tensor.index))
        editor.main.inputs = [narrow if i == tensor.index else i for i in editor.main.inputs]
    for reader, pairs in widened.items():
        with editor.main.replacing(reader):
            for narrow, wide in pairs:
                editor.main.add(Op.DEQUANTIZE, [narrow], [wide])
            editor.main.copy(reader)
    return Rewrite.of(editor) if floats else None
