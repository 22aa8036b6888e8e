"""In-place operators, whose output is an alias of an input that dies there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from microtwin.schema import Model
from microtwin.static_alloc.buffers import Buffer, BufferKey, Plan, TensorKey

Planner = Callable[[Sequence[Buffer]], Plan]
InplaceAliases = Mapping[BufferKey, BufferKey]
"""{output: the input that it overwrites}, in execution order within each subgraph."""


def find_inplace_aliases(
    model: Model, candidates: Mapping[tuple[int, int], Sequence[int]]
) -> dict[BufferKey, BufferKey]:
    """Return the outputs that can safely overwrite an input.

    `candidates` gives, by (subgraph, operator), the positions of the inputs that the kernel can
    overwrite with its first output as it goes.
    """
    aliases: dict[BufferKey, BufferKey] = {}
    for subgraph in model.subgraphs:
        last_reader = {index: op.index for op in subgraph.operators for index in op.inputs}
        results = set(subgraph.outputs)
        for op in subgraph.operators:
            positions = candidates.get((subgraph.index, op.index), ())
            for position in positions:
                source = subgraph.tensors[op.inputs[position]]
                output = subgraph.tensors[op.outputs[0]]
                if (
                    last_reader[source.index] == op.index
                    and all(i in positions for i, t in enumerate(op.inputs) if t == source.index)
                    and source.index not in results
                    and source.data is None
                    and source.type != "resource"
                    and not (source.is_variable or output.is_variable)
                    and source.size == output.size
                    and source.nbytes == output.nbytes > 0
                ):
                    taker = TensorKey(subgraph.index, output.index)
                    aliases[taker] = TensorKey(subgraph.index, source.index)
                    break
    return aliases


def merge_aliases(
    buffers: Sequence[Buffer], aliases: InplaceAliases
) -> tuple[list[Buffer], dict[BufferKey, BufferKey]]:
    """Return one buffer for each chain of aliases, and {member: the chain's first}.

    Buffers that an offline plan fixes stay as they are.
    """
    merged = {buffer.key: buffer for buffer in buffers}
    movable = {buffer.key for buffer in buffers if buffer.offset is None}
    owners: dict[BufferKey, BufferKey] = {}
    for output, source in aliases.items():
        if output in movable and source in movable:
            owner = owners[output] = owners.get(source, source)
            last = max(merged[owner].last, merged.pop(output).last)
            merged[owner] = replace(merged[owner], last=last)
    return list(merged.values()), owners


def plan_shared(buffers: Sequence[Buffer], aliases: InplaceAliases, planner: Planner) -> Plan:
    """Plan with these aliases, unless the planner does worse with them than without."""
    separate = planner(buffers)
    merged, owners = merge_aliases(buffers, aliases)
    if not owners:
        return separate
    plan = planner(merged)
    if plan.size > separate.size:
        return separate
    offsets = {buffer.key: at for buffer, at in zip(plan.buffers, plan.offsets, strict=True)}
    return Plan(tuple(buffers), tuple(offsets[owners.get(b.key, b.key)] for b in buffers))
