"""From models to the files of their firmware."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import wrap

from microtwin.codegen import byte_list, comment, describe_ports, identifier, string
from microtwin.devices import (
    HEAP_ALLOWANCE,
    IDF_COMPONENT,
    Device,
    DeviceSource,
    as_graph,
    count_resource_variables,
    idf_component,
    int8_registrations,
    measure_arena,
    measure_shared_arena,
    method_name,
)
from microtwin.interpreter import CONFIGURE, CONFIGURE_CUSTOM, Finding, Graph, unsupported_model
from microtwin.schema import (
    DEFAULT_LIMITS,
    Limits,
    Model,
    ModelError,
    ModelSource,
    Op,
    Tensor,
    UsageError,
    as_tflite,
    names_wrong_arguments,
    sentence,
)
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE
from microtwin.tools.common.model_outline import pack_outline
from microtwin.tools.common.plans import device_of_build, recorded_build
from microtwin.tools.common.setup import Setup
from microtwin.tools.export.build_checks import build_checks
from microtwin.tools.export.guards import golden_findings, model_findings, plan_note
from microtwin.tools.export.self_test import self_test_values
from microtwin.tools.golden import Tolerance, load_golden
from microtwin.tools.golden.storage import GoldenSource
from microtwin.tools.inputs.labels import Labels, class_names
from microtwin.tools.io.templates import render


@dataclass(frozen=True, slots=True)
class Export:
    files: dict[str, str]
    """The sources by file name; empty if there is a blocker that was not forced."""
    device: str | None
    """The device's name; None for a probe of an unknown device."""
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]


@names_wrong_arguments
def export_firmware(
    models: Sequence[ModelSource],
    device: DeviceSource = None,
    *,
    name: str | None = None,
    golden: GoldenSource | None = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    probe: bool = False,
    force: bool = False,
    labels: Labels | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> dict[str, str]:
    """Return {file name: source}. `name` starts the C names of one model, or of several's resolver.

    `device` may be left out only for a probe, or for models that were optimised for one build.
    Unless `force` is set, an UnsupportedModelError lists whatever the device would get wrong.
    """
    export = prepare_export(
        models, Setup.of(device, limits=limits), name, golden, tolerance, probe, force, labels
    )
    if not export.files:
        raise unsupported_model(export.blockers[0].location.file, export.blockers)
    return export.files


def prepare_export(
    models: Sequence[ModelSource],
    setup: Setup,
    name: str | None = None,
    golden: GoldenSource | None = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    probe: bool = False,
    force: bool = False,
    labels: Labels | None = None,
) -> Export:
    setup.require_tflm("export")
    if isinstance(models, str | os.PathLike | bytes | Model):
        models = [models]
    loaded = [setup.load(model) for model in models]
    if not loaded:
        raise UsageError("there are no models to export")
    if len(loaded) > 1 and (golden is not None or labels is not None):
        given = "the labels belong" if golden is None else "a golden belongs"
        raise UsageError(f"{given} to one model, but there are {len(loaded)}")
    graphs = dict(
        zip(_names(loaded, name), (as_graph(m, setup.limits) for m in loaded), strict=True)
    )
    recorded = None if golden is None else load_golden(golden, limits=setup.limits)
    if not setup.device_name:
        setup = Setup.of(_recorded_device(loaded, probe), limits=setup.limits)
    findings = {own: list(model_findings(g, setup.device, probe)) for own, g in graphs.items()}
    first, *others = graphs
    if recorded:
        findings[first] += golden_findings(graphs[first], recorded, setup, tolerance)
    everything = [finding for found in findings.values() for finding in found]
    blockers = tuple(finding for finding in everything if finding.blocks)
    warnings = tuple(finding for finding in everything if not finding.blocks)
    if blockers and not force:
        return Export({}, setup.device_name, blockers, warnings)
    prefix = identifier(name or "models") if others else first
    files: dict[str, str] = {}
    for own, graph in graphs.items():
        values = _model(own, graph, setup, findings[own]) | _labels(graph.model, labels)
        files |= _render(own, ("model.h", "model.c"), values)
    variables = {own: count_resource_variables(graph.model) for own, graph in graphs.items()}
    shared = _shared(list(graphs.values()), setup.device) if others and setup.device_name else None
    # A probe is meant to meet a build that is not yet known.
    checks = None if probe else build_checks(list(graphs.values()), setup.device)
    values = _operators(list(graphs.values()), setup.device) | _library(setup.device)
    values |= {"variables": variables, "shared": shared, "checks": checks}
    files |= _render(prefix, ("ops.h",), values)
    if recorded:
        values = self_test_values(recorded, graphs[first].model, tolerance)
        files |= _render(prefix, ("golden.h", "golden.c", "golden_tflm.h"), values)
    if probe:
        files |= _render(prefix, ("probe.h",), _probe(graphs, setup.device_name or ""))
    if component := idf_component(setup.device):
        files[IDF_COMPONENT] = component
    return Export(files, setup.device_name, blockers, warnings)


def _recorded_device(models: Sequence[Model], probe: bool) -> Device | None:
    """Return the build that all the models were optimised for. A probe may do without one."""
    builds = set(map(recorded_build, models))
    device = device_of_build(*builds) if len(builds) == 1 else None
    if device or probe:
        return device
    named = "; ".join(sorted(builds - {""}))
    raise UsageError(
        "the arena's size depends on the firmware's kernels, but no device is named"
        + f" (optimised for: {named})" * bool(named),
        fix="Pass --device; `microtwin devices` lists them",
    )


def _model(name: str, graph: Graph, setup: Setup, findings: Sequence[Finding]) -> dict[str, object]:
    device, model = setup.device, as_tflite(graph.stored_model, setup.limits)
    arena = measure_arena(graph, device)
    notes = [plan_note(graph, device)]
    for finding in findings:
        told = sentence(finding.message, replace(finding.location, file=None))
        notes.append(f"{'Forced in spite of a blocker' if finding.blocks else 'Warning'}: {told}.")
    return {
        "data": byte_list(model.data),
        "size": len(model.data),
        "ports": describe_ports(name, model.data, *_ports(graph.model)),
        **_library(device),
        "arena": arena.minimum if setup.device_name else None,
        "heap_allowance": HEAP_ALLOWANCE,
        "device": comment(device.name),
        "estimates": [comment(reason) for reason in arena.estimates],
        "variables": count_resource_variables(model),
        "notes": [comment(note) for note in notes if note],
    }


def _ports(model: Model) -> list[list[Tensor]]:
    main = model.main
    return [[main.tensors[index] for index in side] for side in (main.inputs, main.outputs)]


def _labels(model: Model, labels: Labels | None) -> dict[str, object]:
    """Return the names of the first output's classes as C strings."""
    if labels is None:
        return {"labels": []}
    outputs = _ports(model)[1]
    count = outputs[0].shape[-1] if outputs and outputs[0].shape else 1
    return {"labels": list(map(string, class_names(labels, count)))}


def _library(device: Device) -> dict[str, object]:
    release = device.build.release
    return {"library": comment(device.build.title), "header": release and release.header}


def _shared(graphs: Sequence[Graph], device: Device) -> dict[str, object] | None:
    try:
        arena = measure_shared_arena(graphs, device)
    except ModelError:  # One of them cannot share, which `memory --shared` explains.
        return None
    return {"minimum": arena.minimum, "estimates": list(map(comment, arena.estimates))}


def _probe(graphs: Mapping[str, Graph], device: str) -> dict[str, object]:
    subjects = [
        {
            "name": name,
            "id": f"{zlib.crc32(graph.stored_model.data):08x}",
            "outline": wrap(pack_outline(graph.stored_model, device), 96),
        }
        for name, graph in graphs.items()
    ]
    return {
        "subjects": subjects,
        "most_nodes": max(1, *(len(g.all_nodes) for g in graphs.values())),
    }


def _render(name: str, templates: Sequence[str], values: Mapping[str, object]) -> dict[str, str]:
    names = {"name": name, "NAME": name.upper()}
    return {
        f"{name}_{t}": render("microtwin.tools.export", t, **names, **values) for t in templates
    }


def _names(models: Sequence[Model], chosen: str | None) -> list[str]:
    stems = [Path(model.source or "model").stem for model in models]
    names = [identifier(stem) for stem in ([chosen] if chosen and not stems[1:] else stems)]
    if len({name.upper() for name in names}) < len(names):
        message = f"the models would get the same name in C: {', '.join(names)}"
        raise UsageError(message, fix="Rename one of the files")
    return names


def _operators(graphs: Sequence[Graph], device: Device) -> dict[str, object]:
    nodes = [node for graph in graphs for node in graph.all_nodes]
    headers = int8_registrations(nodes, device.build)
    calls, custom = set(), set()
    for name, opcode in {node.name: node.operator.opcode for node in nodes}.items():
        if opcode == Op.CUSTOM and not resolver_method(opcode, name):
            custom.add(name)
        else:  # If TFLM has no such method, the firmware adds one, or the export was forced.
            kernel = f"tflite::Register_{name}_INT8()" if name in headers else ""
            calls.add(f"{method_name(name)}({kernel})")
    functions: dict[str, str] = {}
    for name in sorted(custom):
        function = f"Register_{identifier(name)}"
        functions[function + f"_{len(functions)}" * (function in functions)] = string(name)
    return {"calls": sorted(calls), "custom": functions, "includes": sorted(set(headers.values()))}


def resolver_method(opcode: int, name: str) -> str | None:
    """Return the resolver's method for an operator, or None if TFLM has no kernel for it."""
    if opcode == Op.CUSTOM:
        known = name == "ethos-u" or (name in CONFIGURE_CUSTOM and CONFIGURE_CUSTOM[name].types)
    else:
        known = opcode in CONFIGURE and CONFIGURE[opcode].types
    return method_name(name) if known else None
