"""Which builds an optimised model was made for, and under which libraries its plan is safe."""

import re
from contextlib import suppress
from dataclasses import replace

from microtwin.devices import Device, load_device, measure_arena, shipped_name, shipped_names
from microtwin.interpreter import Graph
from microtwin.passes import planning
from microtwin.schema import Model, ModelError, UsageError

_LIBRARIES = {
    "the reference kernels": "cortex-m4",
    "CMSIS-NN": "cortex-m4-cmsis-nn",
    "ESP-NN up to 1.2.3": "esp32",
}
"""A device for each library. Its variants agree on which operators may work in place."""


def safe_for(graph: Graph, level: int, device: Device) -> str:
    """Return the libraries under which a plan holds that is safe on `device`."""
    library, made = device.build.library, planning.read_assumptions(graph.model)
    if made and made.kept:  # Another build's scratch buffers may land on a kept tensor.
        return f"the build {device.build.name} only, as it keeps tensors intact"
    if level == planning.Level.PACK:
        return "every kernel library"
    own = f"the {library.name} kernels only" + f" ({library.variant})" * bool(library.variant)
    if level == planning.Level.OVERLAP:
        return own
    devices = {name: load_device(source) for name, source in _LIBRARIES.items()}
    safe = [name for name, other in devices.items() if not planning.audit_plan(graph, other)]
    if library.name not in (other.kernels for other in devices.values()):
        safe.append(f"the {library.name} kernels")
    return " and ".join(filter(None, (", ".join(safe[:-1]), *safe[-1:]))) or own


def build_to_record(graph: Graph, device: Device) -> str:
    """Return the build's name, marked if a profile makes it differ from the shipped build."""
    with suppress(UsageError):
        if shipped_name(device.name):
            arenas = [measure_arena(graph, each) for each in (device, load_device(device.name))]
            if arenas[0].figures == arenas[1].figures:
                return device.build.name
    return f"{device.build.name}, as the profile {device.name} describes it"


def recorded_build(model: Model) -> str:
    """Return the build that `optimize` was given for this model, or "" if there was none."""
    with suppress(ModelError):  # The plan's audit reports damaged metadata.
        if assumptions := planning.read_assumptions(model):
            return assumptions.build
    return ""


def device_of_build(build: str) -> Device | None:
    """Return the first shipped device that has this build, without its chip's budgets."""
    if not build:
        return None
    releases = "+".join(re.findall(r"\d+\.\d+\.\d+", build))
    for version in dict.fromkeys(("", releases, *re.findall(r"[^\s,]+", build))):
        for name in shipped_names():
            with suppress(UsageError):
                device = load_device(f"{name}@{version}".rstrip("@"))
                if device.build.name == build:
                    return replace(device, ram=None, flash=None, whole_chip=False)
    return None
