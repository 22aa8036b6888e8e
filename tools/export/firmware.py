"""From models to the files of their firmware."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from microtwin.schema import (
    Limits,
    Location,
    Model,
    ModelError,
    ModelSource,
    Op,
    UsageError,
    load_model,
)
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.tools.devices import DeviceSource, load_device
from microtwin.tools.devices.arena import as_graph, count_resource_variables, measure_arena
from microtwin.tools.export import c_text
from microtwin.tools.export.resolver import resolver_method
from microtwin.tools.export.self_test import self_test_values
from microtwin.tools.golden import Tolerance, load_golden
from microtwin.tools.golden.comparison import DEFAULT_TOLERANCE
from microtwin.tools.golden.storage import GoldenSource
from microtwin.tools.templates import render


def export_firmware(
    models: Sequence[ModelSource],
    device: DeviceSource = None,
    *,
    name: str | None = None,
    golden: GoldenSource | None = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    limits: Limits = DEFAULT_LIMITS,
) -> dict[str, str]:
    """{file name: source}. `name` starts the names of one model, or of several models' resolver."""
    loaded, target = [load_model(model, limits=limits) for model in models], load_device(device)
    if not loaded or (golden is not None and len(loaded) > 1):
        raise UsageError(f"got {len(loaded)} models, but needs one, or several and no golden")
    names = _names(loaded, name)
    prefix = names[0] if len(loaded) == 1 else c_text.identifier(name or "models")
    files: dict[str, str] = {}
    variables = {}
    for model, own in zip(loaded, names, strict=True):
        arena = measure_arena(as_graph(model, limits), target)
        variables[own] = count_resource_variables(model)
        values = {
            "data": c_text.byte_list(model.data),
            "size": len(model.data),
            "arena": arena.minimum,
            "device": c_text.comment(target.name),
            "estimates": [c_text.comment(reason) for reason in arena.estimates],
            "variables": variables[own],
        }
        files |= _render(own, ("model.h", "model.c"), values)
    files |= _render(prefix, ("ops.h",), {**_operators(loaded), "variables": variables})
    if golden is not None:
        recorded, graph = load_golden(golden, limits=limits), as_graph(loaded[0], limits)
        values = self_test_values(recorded, graph.model, tolerance)
        files |= _render(prefix, ("golden.h", "golden.c", "golden_tflm.h"), values)
    return files


def _render(name: str, templates: Sequence[str], values: Mapping[str, object]) -> dict[str, str]:
    names = {"name": name, "NAME": name.upper()}
    return {
        f"{name}_{t}": render("microtwin.tools.export", t, **names, **values) for t in templates
    }


def _names(models: Sequence[Model], chosen: str | None) -> list[str]:
    stems = [Path(model.source or "model").stem for model in models]
    names = [c_text.identifier(stem) for stem in ([chosen] if chosen and not stems[1:] else stems)]
    if len({name.upper() for name in names}) < len(names):
        message = f"the models would get the same name in C: {', '.join(names)}"
        raise UsageError(message, fix="Rename one of the files")
    return names


def _operators(models: Sequence[Model]) -> dict[str, object]:
    methods, custom = set(), set()
    for model in models:
        for operator in (op for subgraph in model.subgraphs for op in subgraph.operators):
            if method := resolver_method(operator.opcode, operator.name):
                methods.add(method)
            elif operator.opcode == Op.CUSTOM and not operator.name.startswith("Flex"):
                custom.add(operator.name)
            else:
                message = f"needs {operator.name}, which no TFLM resolver has"
                raise ModelError(message, Location(model.source), "See microtwin check")
    functions: dict[str, str] = {}
    for name in sorted(custom):
        function = f"Register_{c_text.identifier(name)}"
        functions[function + f"_{len(functions)}" * (function in functions)] = c_text.string(name)
    return {"methods": sorted(methods), "custom": functions}
