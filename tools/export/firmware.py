"""From models to the files of their firmware."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import wrap

from microtwin import devices, schema
from microtwin.codegen import byte_list, comment, describe_ports, identifier, string
from microtwin.devices import Device, DeviceSource
from microtwin.interpreter import CONFIGURE, CONFIGURE_CUSTOM, Finding, Graph, unsupported_model
from microtwin.schema import DEFAULT_LIMITS, Limits, Model, ModelSource, Op, UsageError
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

Values = dict[str, object]
"""The variables of a template."""


@dataclass(frozen=True, slots=True)
class Export:
    """The sources of a firmware, and the findings on its models."""

    files: dict[str, str]
    """The sources by file name; empty if there is a blocker that was not forced."""
    device: str | None
    """The device's name; None for a probe of an unknown device."""
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]


@schema.names_wrong_arguments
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
    """Return each source file's text by its name.

    `name` starts the C names of a single model, or of the resolver that several share.
    `device` may be left out only for a probe, or for models that were optimised for one build.
    Unless `force` is set, an UnsupportedModelError lists whatever the device would get wrong.
    """
    setup = Setup.of(device, limits=limits)
    export = prepare_export(models, setup, name, golden, tolerance, probe, force, labels)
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
    """Do as `export_firmware` does, but return the findings too."""
    setup.require_tflm("export")
    graphs = _load(models, name, setup)
    first, *others = graphs
    if others and (golden is not None or labels is not None):
        given = "the labels belong" if golden is None else "a golden belongs"
        raise UsageError(f"{given} to one model, but there are {len(graphs)}")
    recorded = None if golden is None else load_golden(golden, limits=setup.limits)
    if not setup.device_name:
        setup = Setup.of(_recorded_device(graphs.values(), probe), limits=setup.limits)
    findings = {own: list(model_findings(g, setup.device, probe)) for own, g in graphs.items()}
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
        values = _model(own, graph, setup, findings[own], labels)
        files |= render_files(own, ("model.h", "model.c"), values)
    files |= render_files(prefix, ("ops.h",), _resolver(graphs, setup, probe))
    if recorded:
        values = self_test_values(recorded, graphs[first].model, tolerance)
        files |= render_files(prefix, ("golden.h", "golden.c", "golden_tflm.h"), values)
    if probe:
        files |= render_files(prefix, ("probe.h",), _probe(graphs, setup.device_name or ""))
    if component := devices.idf_component(setup.device):
        files[devices.IDF_COMPONENT] = component
    return Export(files, setup.device_name, blockers, warnings)


def _load(sources: Sequence[ModelSource], chosen: str | None, setup: Setup) -> dict[str, Graph]:
    """Return each model by its name in C, which is its file's unless one is chosen for it alone."""
    if isinstance(sources, str | os.PathLike | bytes | Model):
        sources = [sources]
    models = [setup.load(source) for source in sources]
    if not models:
        raise UsageError("there are no models to export")
    stems = [Path(model.source or "model").stem for model in models]
    names = [identifier(stem) for stem in ([chosen] if chosen and not stems[1:] else stems)]
    if len({name.upper() for name in names}) < len(names):
        message = f"the models would get the same name in C: {', '.join(names)}"
        raise UsageError(message, fix="Rename one of the files")
    graphs = (devices.as_graph(model, setup.limits) for model in models)
    return dict(zip(names, graphs, strict=True))


def _recorded_device(graphs: Iterable[Graph], probe: bool) -> Device | None:
    """Return the build that all the models were optimised for. A probe may do without one."""
    builds = {recorded_build(graph.model) for graph in graphs}
    device = device_of_build(*builds) if len(builds) == 1 else None
    if device or probe:
        return device
    named = "; ".join(sorted(builds - {""}))
    raise UsageError(
        "the arena's size depends on the firmware's kernels, but no device is named"
        + f" (optimised for: {named})" * bool(named),
        fix="Pass --device; `microtwin devices` lists them",
    )


def _model(
    name: str, graph: Graph, setup: Setup, findings: Sequence[Finding], labels: Labels | None
) -> Values:
    device, model = setup.device, schema.as_tflite(graph.stored_model, setup.limits)
    arena = devices.measure_arena(graph, device)
    main = graph.model.main
    inputs, outputs = ([main.tensors[i] for i in side] for side in (main.inputs, main.outputs))
    classes = outputs[0].shape[-1] if outputs and outputs[0].shape else 1
    notes = [plan_note(graph, device)]
    for finding in findings:
        told = schema.sentence(finding.message, replace(finding.location, file=None))
        notes.append(f"{'Forced in spite of a blocker' if finding.blocks else 'Warning'}: {told}.")
    return {
        "data": byte_list(model.data),
        "size": len(model.data),
        "ports": describe_ports(name, model.data, inputs, outputs),
        "labels": [] if labels is None else list(map(string, class_names(labels, classes))),
        "library": comment(device.build.title),
        "arena": arena.minimum if setup.device_name else None,
        "heap_allowance": devices.HEAP_ALLOWANCE,
        "device": comment(device.name),
        "estimates": [comment(reason) for reason in arena.estimates],
        "variables": devices.count_resource_variables(model),
        "notes": [comment(note) for note in notes if note],
    }


def _resolver(named: Mapping[str, Graph], setup: Setup, probe: bool) -> Values:
    graphs, device = list(named.values()), setup.device
    return _operators(graphs, device) | {
        "library": comment(device.build.title),
        "header": device.build.release and device.build.release.header,
        "variables": {
            name: devices.count_resource_variables(graph.model) for name, graph in named.items()
        },
        "shared": _shared(graphs, device) if graphs[1:] and setup.device_name else None,
        # A probe is meant to meet a build that is not yet known.
        "checks": None if probe else build_checks(graphs, device),
    }


def _shared(graphs: Sequence[Graph], device: Device) -> Values | None:
    try:
        arena = devices.measure_shared_arena(graphs, device)
    except schema.ModelError:  # One of them cannot share, which `memory --shared` explains.
        return None
    return {"minimum": arena.minimum, "estimates": list(map(comment, arena.estimates))}


def _probe(graphs: Mapping[str, Graph], device: str) -> Values:
    subjects = [
        {
            "name": name,
            "id": f"{zlib.crc32(graph.stored_model.data):08x}",
            "outline": wrap(pack_outline(graph.stored_model, device), 96),
        }
        for name, graph in graphs.items()
    ]
    most_nodes = max(1, *(len(graph.all_nodes) for graph in graphs.values()))
    return {"subjects": subjects, "most_nodes": most_nodes}


def render_files(name: str, templates: Sequence[str], values: Values) -> dict[str, str]:
    """Return the text of each template, by the name of its file."""
    names = {"name": name, "NAME": name.upper()}
    return {
        f"{name}_{t}": render("microtwin.tools.export", t, **names, **values) for t in templates
    }


def _operators(graphs: Sequence[Graph], device: Device) -> Values:
    nodes = [node for graph in graphs for node in graph.all_nodes]
    headers = devices.int8_registrations(nodes, device.build)
    calls, custom = set(), set()
    for name, opcode in {node.name: node.operator.opcode for node in nodes}.items():
        if opcode == Op.CUSTOM and not resolver_method(opcode, name):
            custom.add(name)
        else:  # If TFLM has no such method, the firmware adds one, or the export was forced.
            kernel = f"tflite::Register_{name}_INT8()" if name in headers else ""
            calls.add(f"{devices.method_name(name)}({kernel})")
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
    return devices.method_name(name) if known else None
