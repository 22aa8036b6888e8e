"""Holding a model's arena and file against their budgets, with advice that can reach them."""

from collections.abc import Iterator
from math import inf

from microtwin.devices import (
    HEAP_ALLOWANCE,
    ArenaSize,
    Device,
    fill_arena,
    measure_arena,
    was_probed,
)
from microtwin.interpreter import FULL_INTEGER, Cause, Finding, Graph, Verdict
from microtwin.passes import strip
from microtwin.schema import Location, write_model
from microtwin.tools.check.int8_sizes import as_int8

_REFUSES = Verdict.TFLM_REFUSES
_TO_INT8 = f"{FULL_INTEGER}, and set inference_input_type and inference_output_type to tf.int8"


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
        yield Finding(_REFUSES, Cause.RAM, where, message, _smaller_arena(graph, device, ram))
    elif device.whole_chip and needed + HEAP_ALLOWANCE > ram:
        message = "its arena fits only if it starts at a multiple of 16"
        fix = f"Align it, or give one from the heap {needed + HEAP_ALLOWANCE:,} bytes"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, "it depends on the arena's address")
    elif ram == device.ram and needed > (block := device.largest_block or inf):
        message = f"its arena must lie in one piece, but the chip's largest has {block:,} bytes"
        fix = "Try microtwin optimize, or put the arena in external RAM and pass its size as --ram"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, "a board may have more RAM outside")


def _smaller_arena(graph: Graph, device: Device, ram: int) -> str:
    if graph.findings_of(Verdict.UNSUPPORTED):
        return "Remove the other blockers first, since this figure is then only an estimate"
    from microtwin.passes.splitting import find_remedy  # Most checks need not wait for it.

    remedy = find_remedy(graph, device, ram)
    ways = [] if remedy.flags is None else [str(remedy)]
    computed = [tensor for node in graph.all_nodes for tensor in node.outputs]
    is_float = computed and max(computed, key=lambda tensor: tensor.nbytes).type == "float32"
    if is_float and (narrow := as_int8(graph)):
        size, short = measure_arena(narrow, device).minimum, ""
        if size > ram and not ways:
            ways, short = [str(remedy)], ", so it must then be split or made smaller too"
        ways.append(f"As int8 it needs about {size:,} bytes{short}: {_TO_INT8}")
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
    size = _stripped_size(graph)
    if size <= flash:
        return f"microtwin optimize --strip leaves about {size:,} bytes"
    narrow = as_int8(graph)
    if not narrow or (as_narrow := _stripped_size(narrow)) >= size:
        return f"Use fewer weights: even stripped it takes about {size:,} bytes"
    if as_narrow <= flash:
        return f"As int8, and stripped, it takes about {as_narrow:,} bytes: {FULL_INTEGER}"
    return f"Use fewer weights: even as int8, and stripped, it takes about {as_narrow:,} bytes"


def _stripped_size(graph: Graph) -> int:
    return len(write_model(strip(graph.stored_model).model))
