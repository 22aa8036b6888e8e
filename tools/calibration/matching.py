"""Comparing a probe's allocations and ticks with what each known build would have done."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from microtwin import devices
from microtwin.devices import Allocations, Device, load_device
from microtwin.devices.latency import Runs, misfit
from microtwin.interpreter import Node
from microtwin.static_alloc import align
from microtwin.tools.calibration.probe_log import ProbedModel

Figure = int | tuple[int, ...]
_FEWEST_TICKS = 10
"""The fewest ticks over all of an operator's calls for which the clock is fine enough."""


@dataclass(frozen=True, slots=True)
class Departure:
    """A structure's size, or one field of a node's allocations, that is not as expected."""

    node: Node | None
    field: str
    expected: Figure
    found: Figure

    def __str__(self) -> str:
        found, expected = (
            list(f) if isinstance(f, tuple) else f for f in (self.found, self.expected)
        )
        what = f"{self.node.name}'s {self.field}" if self.node else f"the size of `{self.field}`"
        return f"{what} is {found}, not {expected}"


def known_builds(hint: Device | None) -> list[Device]:
    """Return a device for each build: the hint itself, then on its chip, then on a bare core."""
    chips = [name for name in devices.list_devices() if name.startswith(("cortex-", "esp32"))]
    chips.sort(key=len)
    names = []
    # A probe sees their larger structures. Any other library must be named by the hint.
    libraries = [
        name + suffix
        for name, release in devices.all_releases().items()
        for suffix in ("", "+cmsis-nn")[: 1 + release.optional_cmsis_nn]
        if release.measured and not release.static_memory and not release.note
    ]
    for chip in [hint.name.partition("@")[0], *chips] if hint else chips:
        espressif = devices.is_espressif(chip)
        variant = load_device(chip).build.library.variant
        versions = devices.measured_versions(variant) if espressif else []
        names += [f"{chip}@{version}" for version in versions] or [chip, f"{chip}@reference"]
        names += [] if espressif else [f"{chip}@{name}" for name in libraries]
    builds: dict[str, Device] = {}
    for device in [*filter(None, [hint]), *map(load_device, names)]:
        builds.setdefault(device.build.name, device)
    return list(builds.values())


def departures(models: Sequence[ProbedModel], device: Device) -> list[Departure]:
    known = device.build.abi.sizes
    sizes = {name: size for model in models for name, size in model.sizes.items()}
    found = [
        Departure(None, name, getattr(known, name), size)
        for name, size in sizes.items()
        if size != getattr(known, name)
    ]
    measured = replace(known, **sizes)
    for model in models:
        expected = devices.node_allocations(model.graph, device).items()
        for (node, rule), seen in zip(expected, model.allocations, strict=True):
            found += _of_node(node, rule, seen, devices.view_bytes(node, rule, measured))
    return found


def _of_node(node: Node, rule: Allocations, seen: Allocations, views: int) -> Iterator[Departure]:
    fields: dict[str, tuple[Figure, Figure]] = {
        "options": (rule.options, seen.options),
        "init": (rule.init, seen.init),
        "prepare": (rule.prepare, seen.prepare),
        "scratch": (tuple(map(align, rule.scratch)), seen.scratch),
        "view_bytes": (views, seen.view_bytes or 0),
    }
    for field, (expected, found) in fields.items():
        if expected != found:
            yield Departure(node, field, expected, found)


def timed_runs(models: Sequence[ProbedModel], mhz: float | None) -> Runs:
    """Return each operator's seconds.

    Ticks without a rate are cycles, as in TFLM's Cortex-M port.
    """
    runs = []
    for model in models:
        if rate := model.ticks_per_second or (mhz or 0) * 1e6:
            timed = zip(model.graph.all_nodes, model.calls, model.ticks, strict=True)
            seconds = {
                (node.subgraph, node.operator.index): ticks / calls / rate
                for node, calls, ticks in timed
                if calls and ticks >= _FEWEST_TICKS
            }
            runs.append((model.graph, seconds))
    return runs


def best_timed(candidates: Sequence[Device], models: Sequence[ProbedModel]) -> Device:
    """Return the first device, unless the ticks follow another's formulas far more closely."""
    runs = timed_runs(models, 1)
    misfits = [misfit(runs, device) for device in candidates]
    best = min(misfits)
    return candidates[misfits.index(best) if best < misfits[0] / 2 else 0]
