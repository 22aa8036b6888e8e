"""The chips and boards that microtwin knows, as plain records."""

from dataclasses import dataclass

from microtwin.devices import DeviceSource, load_device, shipped_names

__all__ = ["DeviceSummary", "describe_devices"]


@dataclass(frozen=True, slots=True)
class DeviceSummary:
    """A device's build and budgets. Sizes are in bytes."""

    name: str
    description: str
    core: str | None
    mhz: float | None
    fpu: bool
    ram: int | None
    """A shipped chip's is its whole RAM, of which the firmware needs a part."""
    flash: int | None
    largest_block: int | None
    """The longest stretch of that RAM which can hold an arena, if it is shorter."""
    psram: int | None
    tflm: str
    kernels: str
    """The kernel library's name."""
    kernels_version: str
    variant: str
    """Which of that library's implementations the chip gets."""
    arithmetic: str
    basis: str
    """What its arena figures rest on."""
    notes: tuple[str, ...]


def describe_devices(*devices: DeviceSource) -> list[DeviceSummary]:
    """Describe these names, profiles or lock files; with none, every shipped device."""
    if devices:
        return [_summary(source) for source in devices]
    return [_summary(name, name) for name in shipped_names()]


def _summary(source: DeviceSource, name: str | None = None) -> DeviceSummary:
    device = load_device(source)
    build = device.build
    return DeviceSummary(
        name=name or device.name,
        description=device.description,
        core=device.core,
        mhz=device.mhz,
        fpu=device.fpu,
        ram=device.ram,
        flash=device.flash,
        largest_block=device.largest_block,
        psram=device.psram,
        tflm=device.tflm,
        kernels=device.kernels,
        kernels_version=build.library.version,
        variant=build.library.variant,
        arithmetic=build.arithmetic,
        basis=device.basis,
        notes=(*filter(None, [build.estimate]), *device.notes),
    )
