"""Holding a model's memory and time against their budgets, with advice that can reach them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from microtwin import devices
from microtwin.devices import HEAP_ALLOWANCE, Device, Footprint
from microtwin.devices.latency import Latency, check_positive, describe_time
from microtwin.interpreter import FULL_INTEGER, Cause, Finding, Graph, Verdict
from microtwin.passes import strip
from microtwin.schema import Location, write_model
from microtwin.tools.check.int8_sizes import as_int8
from microtwin.tools.check.needs import Needs
from microtwin.tools.common.setup import Setup

NEEDS_PSRAM = "needs-psram"

_ASK_ALONE = "Check this device alone for advice"
_REFUSES, _MISBEHAVES = Verdict.TFLM_REFUSES, Verdict.TFLM_MISBEHAVES
_QUANTIZE = "run microtwin quantize with some samples. Or else:"
_TO_INT8 = f"{FULL_INTEGER}, and set inference_input_type and inference_output_type to tf.int8"


@dataclass(frozen=True, slots=True)
class Budgets:
    """The RAM, flash and time that a model may take. A size that is None is the device's own."""

    ram: int | None
    flash: int | None
    max_ms: float | None = None
    mhz: float | None = None
    strict: bool = False

    def sizes_on(self, device: Device) -> tuple[int | None, int | None]:
        """Return the budgets for RAM and flash that hold on a device."""
        ram = device.ram if self.ram is None else self.ram
        return ram, device.flash if self.flash is None else self.flash


def size_findings(
    graph: Graph, setup: Setup, needs: Needs, budgets: Budgets, advise: bool
) -> Iterator[Finding]:
    """Hold the arena and the flash against their budgets."""
    device, beside = setup.device, needs.footprint
    ram, flash = budgets.sizes_on(device)
    if not (device.compiled or device.modelled):
        budgeted = budgets.ram is not None or (ram is not None and not device.whole_chip)
        yield _unknown_fit(graph, device, budgeted)
    if needs.arena and ram is not None:
        yield from _arena_findings(graph, device, needs.arena.minimum, beside, budgets.ram, advise)
    was_built = needs.arena or not device.compiled
    if was_built and flash is not None and (excess := needs.flash + beside.code - flash) > 0:
        message = (
            f"the model's {needs.flash:,} bytes and {'about ' * beside.estimated}{beside.code:,} "
            f"of code are {excess:,} over the flash budget"
        )
        fix = _less_flash(graph, setup.chip, excess) if advise else _ASK_ALONE
        yield Finding(_REFUSES, Cause.FLASH, Location(graph.model.source), message, fix)


def _unknown_fit(graph: Graph, device: Device, budgeted: bool) -> Finding:
    """Return what cannot be promised for a build that microtwin does not model."""
    where = Location(graph.model.source)
    if devices.was_probed(graph, device):
        message = "the firmware's kernels are unidentified, so their defects are not known"
        fix = "Run the self-test of `microtwin export --golden` on the device"
        return Finding(_MISBEHAVES, Cause.DEVICE, where, message, fix, "it may have none")
    message = f"{device.build.estimate}, so no fit can be promised"
    fix = "Measure its allocations with `microtwin export --probe` and `microtwin calibrate`"
    if budgeted:
        return Finding(_REFUSES, Cause.RAM, where, message, fix)
    doubt = "it may fit all the same; with --ram this is a blocker"
    return Finding(_MISBEHAVES, Cause.RAM, where, message, fix, doubt)


def _arena_findings(
    graph: Graph, device: Device, needed: int, beside: Footprint, ram: int | None, advise: bool
) -> Iterator[Finding]:
    """Hold an arena against `ram`, or else against what the runtime leaves of the device's RAM."""
    where, internal = Location(graph.model.source), device.ram or 0
    outside = beside.static_ram + beside.stack if ram is None and device.whole_chip else 0
    budget = (internal if ram is None else ram) - outside
    piece = min(device.largest_block or inf, internal - outside) if device.whole_chip else inf
    if piece < needed <= min(device.psram or 0, ram or inf):
        message = f"its arena of {needed:,} bytes fits only in the board's external RAM (PSRAM)"
        fix = "Allocate it there, which is slower, or make the arena smaller"
        doubt = "it runs if the firmware enables that RAM and puts the arena there"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, doubt, NEEDS_PSRAM)
    elif needed > budget:
        message = f"its arena needs {needed:,} bytes, {needed - budget:,} over the budget"
        if outside:
            message += f", which also holds {outside:,} of static RAM and stack"
        elif (
            advise
            and not device.compiled
            and (log := devices.fill_arena(graph, device, budget).log)
        ):
            message += f'. TFLM would log "{log}"'
        fix = _smaller_arena(graph, device, int(min(budget, piece))) if advise else _ASK_ALONE
        yield Finding(_REFUSES, Cause.RAM, where, message, fix)
    elif needed > piece and budget <= internal:
        message = f"its arena needs {needed:,} bytes in one piece; the chip's largest has {piece:,}"
        fix = _smaller_arena(graph, device, int(piece)) if advise else _ASK_ALONE
        fix += ". If the board has external RAM, pass its size as --ram"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, defect="ram-in-one-piece")
    elif device.whole_chip and not device.compiled and needed + HEAP_ALLOWANCE > budget:
        message = "its arena fits only if it starts at a multiple of 16"
        fix = f"Align it, or give one from the heap {needed + HEAP_ALLOWANCE:,} bytes"
        yield Finding(_REFUSES, Cause.RAM, where, message, fix, "it depends on the arena's address")


def _smaller_arena(graph: Graph, device: Device, ram: int) -> str:
    if device.compiled:
        return "Try microtwin compile --input-rows, which needs no room for the whole input"
    if graph.findings_of(Verdict.UNSUPPORTED):
        return "Remove the other blockers first, since this figure is then only an estimate"
    from microtwin.passes.splitting import find_remedy  # Most checks need not wait for it.

    remedy = find_remedy(graph, device, ram)
    ways = [] if remedy.flags is None else [str(remedy)]
    computed = [tensor for node in graph.all_nodes for tensor in node.outputs]
    is_float = computed and max(computed, key=lambda tensor: tensor.nbytes).type == "float32"
    if is_float and (narrow := as_int8(graph)):
        size, short = devices.measure_arena(narrow, device).minimum, ""
        if size > ram and not ways:
            ways, short = [str(remedy)], ", so it must then be split or made smaller too"
        ways.append(f"As int8 it needs about {size:,} bytes{short}: {_QUANTIZE} {_TO_INT8}")
    elif not ways:
        return (
            f"Shrink the input, or the layer that microtwin memory shows at the peak: no plan "
            f"and no rewrite goes below {remedy.minimum:,} bytes"
        )
    return ". ".join(ways)


def _less_flash(graph: Graph, device: Device, excess: int) -> str:
    if device.compiled:
        return "Try microtwin compile --small, or use fewer weights"
    savings, room = devices.code_savings(graph, device), len(graph.model.data) - excess
    ways = [f"Building with {way} saves about {saved:,} bytes" for way, saved in savings.items()]
    if room <= 0:
        return ". ".join(["The code alone is over the budget", *ways, _smaller_file(graph, room)])
    return ". ".join([_smaller_file(graph, room), *ways])


def _smaller_file(graph: Graph, flash: int) -> str:
    if graph.findings_of(Verdict.UNSUPPORTED):
        return "Use fewer weights"
    size = _stripped_size(graph)
    if size <= flash:
        return f"microtwin optimize --strip leaves about {size:,} bytes"
    narrow = as_int8(graph)
    if not narrow or (as_narrow := _stripped_size(narrow)) >= size:
        return f"Use fewer weights: even stripped it takes about {size:,} bytes"
    takes = f"int8, and stripped, it takes about {as_narrow:,} bytes"
    if as_narrow <= flash:
        return f"As {takes}: {_QUANTIZE} {FULL_INTEGER}"
    return f"Use fewer weights: even as {takes}"


def _stripped_size(graph: Graph) -> int:
    return len(write_model(strip(graph.stored_model).model))


def time_findings(latency: Latency, max_ms: float, where: Location) -> Iterator[Finding]:
    """Hold a run's time against the budget. One that cannot be judged does not pass."""
    check_positive(max_ms, "the time budget in milliseconds")
    time, fix = latency.milliseconds, "microtwin latency shows the costliest layers"
    if time is None:
        reason, _, fix = latency.basis.partition(". ")
        message = f"no time can be promised: {reason}"
        yield Finding(_REFUSES, Cause.TIME, where, message, fix)
    elif time.high > max_ms:
        doubt = None if time.low > max_ms else "the range straddles the budget"
        message = f"a run takes {describe_time(time)}, against a budget of {max_ms:g} ms"
        yield Finding(_REFUSES, Cause.TIME, where, message, fix, doubt)
    elif latency.unbounded:
        message = f"a run may take longer than the budget of {max_ms:g} ms"
        yield Finding(_REFUSES, Cause.TIME, where, message, fix, latency.unbounded)
