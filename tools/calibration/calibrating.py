"""From probes' logs to a profile."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from microtwin import devices, schema
from microtwin.devices import ArenaSize, Device, DeviceSource, Timing
from microtwin.devices.latency import check_positive, fit_timing
from microtwin.schema import DEFAULT_LIMITS, InputError, Limits, Location, UsageError
from microtwin.tools.calibration import matching
from microtwin.tools.calibration.matching import Departure, Figure, known_builds
from microtwin.tools.calibration.probe_log import ProbedModel, read_probe_log
from microtwin.tools.common.records import Report
from microtwin.tools.io.files import PathLike, read_file

Departures = Mapping[Device, Sequence[Departure]]
"""Where the logs depart from each build."""

_UNIDENTIFIED = "unidentified"
_SHAPE_DEPENDENT = ("prepare", "scratch")
_ONE_SCALE = {
    "operators": "FULLY_CONNECTED",
    "when": "per_channel",
    "defect": "dense-per-channel",
    "verdict": "misbehaves",
    "certain": True,
    "message": "the probe showed that this TFLM keeps one scale for per-channel weights",
    "fix": "Update TFLM, or convert with "
    "_experimental_disable_per_channel_quantization_for_dense_layers = True",
}


@dataclass(frozen=True, slots=True)
class Calibration(Report):
    """A profile, and how it compares with the builds that microtwin knows."""

    profile: str
    """The text of a .toml file for `--device`."""
    extends: str
    """The known device that is nearest."""
    matches: tuple[str, ...]
    """A device for each known build that gives the log exactly."""
    differences: tuple[str, ...]
    """Where the log departs from `extends`."""
    arenas: tuple[ArenaSize, ...]
    """The probed models' arenas under the profile, which equal the log's."""
    timed_kernels: tuple[str, ...]
    """The kernels whose speed the profile holds."""
    notes: tuple[str, ...]


@schema.names_wrong_arguments
def calibrate(
    logs: PathLike | bytes | Sequence[PathLike | bytes],
    device: DeviceSource = None,
    *,
    mhz: float | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Calibration:
    """Make a profile from the logs of one firmware's probes, given as paths or as bytes.

    `device` names the chip, for its budgets and to choose among builds that the logs cannot tell
    apart. By default it is the one given to `export`. `mhz` is its clock during the probe.
    A damaged or cut log is an InputError.
    """
    check_positive(mhz, "the clock in MHz")
    models: list[ProbedModel] = []
    where = Location()
    for log in [logs] if isinstance(logs, str | os.PathLike | bytes) else logs:
        where = Location(None if isinstance(log, bytes) else str(log))
        content = log if isinstance(log, bytes) else read_file(log, limits)
        models += read_probe_log(content, where, limits)
    if not models:
        raise UsageError("there is no log to read")
    chip = _chip(device, models[0])
    found = _compare_with_builds(models, chip)
    base = _nearest(found, models, chip, where)
    text = "\n".join(_profile(models, base, found[base], chip or base)) + "\n"
    profile = devices.parse_profile(text, Path("calibrated.toml"))
    timing = fit_timing(matching.timed_runs(models, mhz), profile, mhz)
    matches = tuple(known.name for known in found if not found[known])
    return Calibration(
        profile=f"{text}\n{timing.as_toml()}" if timing else text,
        extends=base.name,
        matches=matches,
        differences=tuple(dict.fromkeys(map(str, found[base]))),
        arenas=tuple(_reproduced(model, profile, where) for model in models),
        timed_kernels=tuple(timing.kernels if timing else ()),
        notes=(*_notes(base, chip, matches), *_clock_notes(models, mhz, timing)),
    )


def _chip(device: DeviceSource, model: ProbedModel) -> Device | None:
    if device is None:
        return (
            devices.load_device(model.exported_for)
            if devices.shipped_name(model.exported_for)
            else None
        )
    chip = devices.load_device(device)
    if chip.compiled:
        raise UsageError("a probe measures TFLM", fix="Name the device without @compiled")
    if not devices.shipped_name(chip.name):
        raise UsageError(f"{chip.name} is a profile", fix="Name a chip or core, or no device")
    return devices.load_device(chip.name)


def _compare_with_builds(models: Sequence[ProbedModel], chip: Device | None) -> Departures:
    """Compare the logs with each known build, but for libraries with other structure sizes."""
    found = {known: matching.departures(models, known) for known in known_builds(chip)}
    return {
        known: departures
        for known, departures in found.items()
        if known is chip or not known.build.release or all(each.node for each in departures)
    }


def _nearest(
    found: Departures, models: Sequence[ProbedModel], chip: Device | None, where: Location
) -> Device:
    """Choose among the closest builds, unless all match and they miscompute different layers."""
    fewest = min(map(len, found.values()))
    nearest = [known for known in found if len(found[known]) == fewest]
    if chip and chip in nearest:
        return chip
    defects = {frozenset(defect.name for defect in each.build.defects) for each in nearest}
    if not fewest and len(defects) > 1:
        message = f"matches builds with different defects: {', '.join(b.name for b in nearest)}"
        fix = "Pass yours as --device, or probe a model with more kinds of layer"
        raise InputError(message, where, fix)
    return matching.best_timed(nearest, models)


def _reproduced(model: ProbedModel, profile: Device, where: Location) -> ArenaSize:
    arena = devices.measure_arena(model.graph, profile).figures
    if (arena.head, arena.tail) != (model.head, model.tail):
        message = (
            f"shows a head of {model.head:,} and a tail of {model.tail:,} bytes, but no profile "
            f"gives these: the nearest has {arena.head:,} and {arena.tail:,}"
        )
        raise InputError(message, where, "Check that all the logs come from one firmware build")
    return arena


def _notes(base: Device, chip: Device | None, matches: Sequence[str]) -> Iterator[str]:
    if chip and chip is not base:
        yield f"this firmware is not what {chip.name} stands for: {base.build.name} is nearer"
    if len(matches) > 1 and chip is not base:
        yield "these builds have the same defects, and the log cannot tell them apart"
    if not matches:
        yield "the profile is exact for the probed layers, and an estimate for any other"


def _clock_notes(
    models: Sequence[ProbedModel], mhz: float | None, timing: Timing | None
) -> Iterator[str]:
    unstated = any(any(model.ticks) and not model.ticks_per_second for model in models)
    if unstated and mhz:
        yield f"the log gives no ticks per second, so they are taken for cycles at {mhz:g} MHz"
    elif unstated:
        yield "the log gives no ticks per second. If its ticks are cycles, pass --mhz"
    elif not timing:
        yield "the log has too few ticks for times. Give the probe a clock that counts microseconds"


def _table(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield a TOML table's lines. JSON's strings, numbers, booleans and lists are valid TOML."""
    return (f"{key} = {json.dumps(value)}" for key, value in fields.items() if value is not None)


def _profile(
    models: Sequence[ProbedModel], base: Device, found: Sequence[Departure], chip: Device
) -> Iterator[str]:
    other_kernels = any(departure.field in _SHAPE_DEPENDENT for departure in found)
    yield "# Written by microtwin calibrate. Add `ram` and `flash` budgets as you need them."
    yield from _table({"extends": base.name, "description": "Calibrated from a probe's log"})
    yield from _table({"tflm": _UNIDENTIFIED if found else None})
    yield from _table({"kernels": _UNIDENTIFIED if other_kernels else None})
    if chip.name.partition("@")[0] != base.name.partition("@")[0]:
        yield from _table({"ram": chip.ram, "flash": chip.flash, "mhz": chip.mhz, "fpu": chip.fpu})
    if sizes := {departure.field: departure.found for departure in found if not departure.node}:
        yield "\n[sizes]"
        yield from _table(sizes)
    if found or base.build.estimate:
        yield from _operators(models, found)
    if any(map(_ignores_channel_scales, found)):
        yield "\n[[quirks]]"
        yield from _table(_ONE_SCALE)


def _ignores_channel_scales(departure: Departure) -> bool:
    """Return whether a per-channel FULLY_CONNECTED got no multipliers, as in older TFLM."""
    node = departure.node
    if not (node and node.name == "FULLY_CONNECTED" and devices.scale_count(node.input(1)) > 1):
        return False
    return departure.field == "prepare" and not departure.found


def _operators(models: Sequence[ProbedModel], found: Sequence[Departure]) -> Iterator[str]:
    """Yield the operators' tables.

    A size that all of an operator's nodes share holds for any model.
    """
    changes: dict[object, dict[str, Figure]] = defaultdict(dict)
    for departure in found:
        changes[departure.node][departure.field] = departure.found
    layers: dict[str, dict[str, dict[str, Figure]]] = defaultdict(dict)
    for node in (node for model in models for node in model.graph.all_nodes):
        layers[node.name].setdefault(devices.layer_form(node), {}).update(changes[node])
    for name, forms in layers.items():
        shared = {}
        for field in ("options", "init"):
            if len(values := {change.get(field) for change in forms.values()}) == 1:
                shared[field] = values.pop()
        key = f"operators.{json.dumps(name, ensure_ascii=False)}"
        if constants := list(_table(shared)):
            yield from (f"\n[{key}]", *constants)
        yield f"\n[{key}.layers]"
        for form, change in forms.items():
            own = ", ".join(_table({k: v for k, v in change.items() if k not in shared}))
            yield f'"{form}" = {{{own and f" {own} "}}}'
