"""A build of TFLM, which decides what firmware does with a model, and a device that runs one."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from enum import StrEnum
from functools import cached_property

from microtwin.devices.abi import Abi
from microtwin.devices.defects import Defect
from microtwin.devices.firmware import Firmware
from microtwin.devices.library import Library
from microtwin.devices.reference import REFERENCE, history
from microtwin.devices.reference.history import MEASURED_TFLM, Tflm
from microtwin.devices.rules import Rule, layered_rules, operator_names
from microtwin.interpreter import Node
from microtwin.schema import Op

MEASURED_AS = {
    **dict.fromkeys(("cortex-m0plus", "cortex-m3"), "cortex-m0plus"),
    **dict.fromkeys(("cortex-m4", "cortex-m7", "cortex-m33"), "cortex-m4"),
    **dict.fromkeys(("cortex-m55", "cortex-m85"), "cortex-m55"),
}
"""Maps each Arm core to the emulated core whose code size and instruction counts it is given."""
_OWN_KERNELS = Library("the firmware's own")


@dataclass(frozen=True, slots=True)
class Timing:
    kernels: Mapping[str, float]
    """By kernel, the nanoseconds for each instruction, or cycle, that its formula gives."""
    other_kernels: float
    """The same over all that were timed."""
    spread: float
    """The factor to either side of the likely time."""
    flash_nanoseconds: float | None = None
    """For each byte of weights that misses the cache. None if no timed model had any."""
    mhz: float | None = None
    """The clock at which it was timed."""

    def as_toml(self) -> str:
        """Return the tables that a profile holds for this timing."""
        figures = asdict(self)
        kernels = figures.pop("kernels")
        lines = [
            "[timing]",
            *(f"{key} = {value}" for key, value in figures.items() if value is not None),
            "\n[timing.kernels]",
            *(f"{json.dumps(name, ensure_ascii=False)} = {rate}" for name, rate in kernels.items()),
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True, slots=True)
class Release:
    """A row of releases.toml, whose comment explains the fields."""

    title: str
    tflm: date
    cmsis_nn: date | None = None
    aliases: Sequence[str] = ()
    reference: Sequence[str] = ()
    lacks: Sequence[str] = ()
    optional_cmsis_nn: bool = False
    static_memory: bool = True
    assertions: bool | None = None
    both_cores: bool = False
    header: str | None = None
    measured: Sequence[str] = ()
    note: str | None = None


class Basis(StrEnum):
    """What a figure rests on."""

    CHIPS = "matched on real chips"
    EMULATOR = "measured on an emulator"
    USER = "measured by the profile's author"
    SOURCE = "read from the source"
    GUESS = "a guess"
    COMPILED = "exact, as the compiler planned it"


@dataclass(frozen=True, eq=False)
class Build:
    """A TFLM version, an ABI and a kernel library. `assemble` makes one."""

    tflm: Tflm
    abi: Abi
    library: Library
    arithmetic: str
    """The name to give to `Interpreter(arithmetic=...)` for this build's numbers."""
    rules: Mapping[str, Rule] = field(repr=False)
    defects: tuple[Defect, ...] = field(repr=False)
    own_kernels: frozenset[str] = frozenset()
    """The operators for which the firmware has a kernel of its own."""
    firmware: Firmware | None = None
    """None if the resolver is written for the model, as `export` does."""
    estimate: str | None = None
    """Why its arena figures are estimates. None if it was measured."""
    promises_fit: bool = True
    """False if they may be far too low."""
    release: Release | None = None
    """The library that ships this build, such as an Arduino library."""

    @property
    def name(self) -> str:
        """The same on every chip that runs this build."""
        return f"{self.tflm.name}, {self.library}"

    @property
    def title(self) -> str:
        """The library and its date in words, for a verdict."""
        library, tflm = self.library, f"TFLM of {self.tflm.day}"
        names = {"reference": "its reference kernels", "cmsis-nn": "CMSIS-NN", "esp-nn": "ESP-NN"}
        kernels = names.get(library.name, library.name)
        kernels += f" {library.version}" * (library.name == "esp-nn")
        is_upstream = self.tflm.name in (MEASURED_TFLM.name, str(self.tflm.day), "pinned")
        if self.release or library.name == "esp-nn":
            name = self.release.title if self.release else self.tflm.name
            return f"{name}, which is {tflm} with {kernels}"
        return f"{tflm if is_upstream else f'TFLM {self.tflm.name}'} with {kernels}"

    def library_of(self, node: Node) -> Library:
        """Return the library whose kernel runs this node."""
        if node.name in self.own_kernels:
            return _OWN_KERNELS
        operators = self.library.operators
        return self.library if operators is None or node.operator.opcode in operators else REFERENCE

    def rule_of(self, node: Node) -> Rule | None:
        rule = self.rules.get(node.name)
        return rule and rule.for_node(node)

    def defects_of(self, node: Node) -> list[Defect]:
        """Return the defects that a configured node meets."""
        met = (defect for defect in self._defects.get(node.name, ()) if defect.applies_to(node))
        found = list({defect.name: defect for defect in met}.values())  # The library's come last.
        # An operator that TFLM lacks has a finding already, and no Add call would help.
        exists = node.name in self.rules or node.operator.opcode == Op.CUSTOM
        if self.firmware and exists and node.name not in self.own_kernels:
            typed = self.library_of(node).name == "cmsis-nn"
            found += filter(None, [self.firmware.missing_kernel(node, typed)])
        return found

    @cached_property
    def _defects(self) -> dict[str, list[Defect]]:
        by_operator = defaultdict(list)
        for defect in self.defects:
            for operator in operator_names(defect.operators):
                by_operator[operator].append(defect)
        return dict(by_operator)


def assemble(tflm: Tflm, abi: Abi, library: Library = REFERENCE) -> Build:
    """Return the build. What the library leaves out comes from the reference kernels."""
    own = () if library is REFERENCE else library.rules
    former = history.rules_on(tflm.day, history.FORMER_RULES)
    rules = layered_rules(*REFERENCE.rules, *former, abi.rules, *own)
    for sizes in history.rules_on(tflm.day, history.FORMER_SIZES):
        abi = replace(abi, sizes=replace(abi.sizes, **sizes))
    dated = history.defects_on(tflm.day, history.LIMITS)
    inherited = (defect for defect in dated if defect.name not in library.lifts)
    defects = filter(None, map(tflm.settle_assertion, (*inherited, *library.defects)))
    return Build(tflm, abi, library, tflm.arithmetic, rules, tuple(defects))


@dataclass(frozen=True, slots=True, eq=False)
class Device:
    """A build of TFLM on a chip. `load_device` makes one."""

    name: str
    description: str
    build: Build = field(repr=False)
    ram: int | None = None
    flash: int | None = None
    mhz: float | None = None
    core: str | None = None
    """Such as "cortex-m4" or "xtensa-lx7"."""
    fpu: bool = True
    """Whether the core has instructions for float32."""
    basis: Basis = Basis.GUESS
    """What its arena figures rest on."""
    whole_chip: bool = False
    """Whether `ram` is all that the chip has, rather than a budget for the arena."""
    largest_block: int | None = None
    """The longest stretch of RAM that can hold an arena, if that is less than all of it."""
    psram: int | None = None
    """The bytes of PSRAM or SDRAM beside the chip, which can hold an arena too."""
    variables_apart: bool = False
    """Whether the firmware creates its resource variables in a second arena."""
    notes: tuple[str, ...] = ()
    """What else its users should know."""
    chip: str | None = None
    """The listed chip that it is, or that the board has."""
    timing: Timing | None = field(default=None, repr=False)
    """Its speed, if a user calibrated it."""
    compiled: bool = False
    """Whether the model runs as the C of `microtwin compile`. The build gives its rounding."""

    @property
    def tflm(self) -> str:
        """The commit or release of TFLM that it describes."""
        return self.build.tflm.name

    @property
    def abi(self) -> str:
        return self.build.abi.name

    @property
    def kernels(self) -> str:
        """The kernel library: "reference", "cmsis-nn", "esp-nn" or another."""
        return self.build.library.name

    @property
    def modelled(self) -> bool:
        """False if its rules are those of another library or version, so no fit is promised."""
        return self.build.promises_fit

    @property
    def measured(self) -> bool:
        """Whether its structure sizes were measured for this version and ABI."""
        return self.build.estimate is None
