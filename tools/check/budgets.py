"""Holding a model's arena and file against their budgets, with advice that can reach them."""

from collections.abc import Iterator
from math import inf

from microtwin.devices import HEAP_ALLOWANCE, ArenaSize, Device, fill_arena, was_probed
from microtwin.interpreter import FULL_INTEGER, Cause, Finding, Graph, Verdict
from microtwin.passes import strip
from microtwin.schema import Location, Tensor, write_model

_REFUSES = Verdict.TFLM_REFUSES


def unknown_fit(graph: Graph, device: Device, budgeted: bool) -> Iterator[Finding]:
    if device.modelled:
        return
    where = Location(graph.model.source)
    if was_probed(graph, device):
        message = "the firmware's kernels are unidentified, so their defects are not known"
        fix = "Run the self-test of `microtwin export --golden` on the device"
        yield Finding(
            Verdict.TFLM_MISBEHAVES, Cause.DEVICE, where, message, fix, "it may have none"
        )
        return
    message = f"{device.build.estimate}, so no fit can be promised"
    fix = "Measure its allocations with `microtwin export --probe` and `microtwin calibrate`"
    if budgeted:
        yield Finding(_REFUSES, Cause.RAM, where, message, fix)
    else:
        doubt = "it may fit all the same; with --ram this is a blocker"
        yield Finding(Verdict.TFLM_MISBEHAVES, Cause.RAM, where, message, fix, doubt)


def arena_findings(graph: Graph, device: Device, arena: ArenaSize, ram: int) -> Iterator[Finding]:
    where, needed = Location(graph.model.source), arena.minimum
    if needed > ram:
        message = f"its arena needs {needed:,} bytes, {needed - ram:,} over the budget"
        if log := fill_arena(graph, device, ram).log:
            message += f'. TFLM would log "{log}"'
        yield Finding(
            _REFUSES, Cause.RAM, where, message, _smaller_arena(graph, device, arena, ram)
        )
    elif device.whole_chip and needed + HEAP_ALLOWANCE > ram:
        message = "its arena fits only if it starts at a multiple of 16"
        fix = f"Align it, or give one from the heap {needed + HEAP_ALLOWANCE:,} bytes"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, "it depends on the arena's address")
    elif ram == device.ram and needed > (block := device.largest_block or inf):
        message = f"its arena must lie in one piece, but the chip's largest has {block:,} bytes"
        fix = "Try microtwin optimize, or put the arena in external RAM and pass its size as --ram"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, "a board may have more RAM outside")


def _smaller_arena(graph: Graph, device: Device, arena: ArenaSize, ram: int) -> str:
    if graph.findings_of(Verdict.UNSUPPORTED):
        return "Remove the other blockers first, since this figure is then only an estimate"
    from microtwin.passes.splitting import find_remedy  # Most checks need not wait for it.

    remedy = find_remedy(graph, device, ram)
    ways = [] if remedy.flags is None else [str(remedy)]
    computed = [tensor for node in graph.all_nodes for tensor in node.outputs]
    if computed and max(computed, key=lambda tensor: tensor.nbytes).type == "float32":
        size = arena.minimum - arena.head * 3 // 4
        short = ""
        if size > ram and not ways:
            ways, short = [str(remedy)], ", so it must then be split or made smaller too"
        ways.append(f"As int8 it needs about {size:,} bytes{short}: {FULL_INTEGER}")
    elif not ways:
        return (
            f"Shrink the input, or the layer that microtwin memory shows at the peak: no plan "
            f"and no rewrite goes below {remedy.minimum:,} bytes"
        )
    return ". ".join(ways)


def flash_findings(graph: Graph, flash: int) -> Iterator[Finding]:
    if (size := len(graph.model.data)) > flash:
        message = f"the file takes {size:,} bytes of flash, {size - flash:,} over the budget"
        where = Location(graph.model.source)
        yield Finding(_REFUSES, Cause.FLASH, where, message, _smaller_file(graph, flash))


def _smaller_file(graph: Graph, flash: int) -> str:
    if graph.findings_of(Verdict.UNSUPPORTED):
        return "Use fewer weights"
    stripped = len(write_model(strip(graph.stored_model).model))
    if stripped <= flash:
        return f"microtwin optimize --strip leaves about {stripped:,} bytes"
    constants = {t.buffer: t for s in graph.model.subgraphs for t in s.tensors if _is_weights(t)}
    saved = sum(tensor.nbytes - tensor.size for tensor in constants.values())
    if stripped - saved <= flash:
        return f"As int8, and stripped, it takes about {stripped - saved:,} bytes: {FULL_INTEGER}"
    least = "as int8, and stripped," if saved else "stripped"
    return f"Use fewer weights: even {least} it takes about {stripped - saved:,} bytes"


def _is_weights(tensor: Tensor) -> bool:
    """A bias has one axis, and keeps its four bytes."""
    return tensor.data is not None and tensor.type.startswith("float") and len(tensor.shape) > 1
