"""The settings that every job shares: device, arithmetic, kernel target, plugins and limits."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from microtwin import devices
from microtwin.devices import PINNED_DEVICE, Device, DeviceSource, OperatorSource
from microtwin.interpreter import Graph, Interpreter, TargetChoice, load_plugin
from microtwin.schema import DEFAULT_LIMITS, Limits, Model, ModelSource, UsageError, load_model
from microtwin.tools.io.files import PathLike

Subject = ModelSource | Interpreter
"""A model, or an interpreter that is already set up for one."""


def parse_budget(size: int | str | None) -> int | None:
    """Return the bytes of a size such as "256K", or None if there is no budget."""
    return None if size is None else devices.parse_size(size)


@dataclass(frozen=True, slots=True)
class Setup:
    """What a job's models are loaded, run and judged with. Build one with `Setup.of`."""

    device: Device
    """The device whose findings hold. If the user named none, it is the pinned TFLM."""
    arithmetic: str | None
    """The one that was asked for, or else the named device's. None leaves the choice open."""
    target: TargetChoice
    plugins: tuple[str, ...]
    limits: Limits
    files: tuple[PathLike, ...]
    """The plugins, the profile and the list of operators, which no output may overwrite."""

    @classmethod
    def of(
        cls,
        device: DeviceSource = None,
        arithmetic: str | None = None,
        target: TargetChoice = None,
        plugins: Iterable[str] = (),
        limits: Limits = DEFAULT_LIMITS,
        operators: OperatorSource | None = None,
    ) -> "Setup":
        """Load the plugins and the device that a public function's keywords name."""
        plugins = tuple(plugins)
        for plugin in plugins:
            load_plugin(plugin)
        loaded = devices.pinned_device() if device is None else devices.load_device(device)
        loaded = devices.with_operators(loaded, operators)
        if loaded.name != PINNED_DEVICE:
            arithmetic = arithmetic or loaded.build.arithmetic
        files = (source for source in (device, operators) if isinstance(source, str | os.PathLike))
        return cls(loaded, arithmetic, target, plugins, limits, (*plugins, *files))

    @property
    def device_name(self) -> str | None:
        """The name that reports give. It is None if the user named no device."""
        return None if self.device.name == PINNED_DEVICE else self.device.name

    @property
    def chip(self) -> Device:
        """The device whose arena and time are reported: the named one, or else cortex-m4."""
        if self.device_name:
            return self.device
        default = devices.load_device()
        return replace(default, build=replace(default.build, firmware=self.device.build.firmware))

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords with which a public function that runs models builds this setup again."""
        names = "device", "arithmetic", "target", "limits"
        return {name: getattr(self, name) for name in names}

    def require_tflm(self, job: str) -> None:
        """Refuse a compiled device for a job whose result is for TFLM."""
        if self.device.compiled:
            message = f"{job} works for TFLM, which {self.device.name} does not use"
            fix = "Use microtwin compile, or name the device without @compiled"
            raise UsageError(message, fix=fix)

    def load(self, model: ModelSource) -> Model:
        return load_model(model, limits=self.limits)

    def graph(self, model: ModelSource) -> Graph:
        return Graph(self.load(model), arithmetic=self.arithmetic or "tflm", limits=self.limits)

    def interpreter(self, model: Subject, **options: Any) -> Interpreter:
        """Return an interpreter for the model. One that is passed in keeps its own settings."""
        if isinstance(model, Interpreter):
            return model
        own: dict[str, Any] = {"arithmetic": self.arithmetic or "tflm", "target": self.target}
        return Interpreter(model, limits=self.limits, **own | options)
