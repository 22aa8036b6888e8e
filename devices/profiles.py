"""Reading and validating a user's profile. docs/devices.md describes the format."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from microtwin.devices.abi import Abi, Sizes
from microtwin.devices.build import Basis, Build, Device, Timing
from microtwin.devices.catalog import parse_size, shipped_device
from microtwin.devices.defects import Defect
from microtwin.devices.firmware import warn_if_misspelt
from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference import REFERENCE
from microtwin.devices.reference.history import MEASURED_TFLM, PINNED, Tflm
from microtwin.devices.rules import Rule, amend, operator_names
from microtwin.devices.vocabulary import CONDITIONS, FORMULAS, written_for
from microtwin.interpreter import ARITHMETICS, Verdict
from microtwin.schema import InputError, Location, UsageError

_LIBRARIES = {
    "reference": REFERENCE,
    # Which of its variants this is remains unknown, so only what all of them allow is safe.
    "cmsis-nn": Library("cmsis-nn", aliasing=Aliasing(REFERENCE.aliasing.same_address)),
}
_Count = Annotated[int, Field(ge=0, lt=2**32)]
_Rate = Annotated[float, Field(gt=0, lt=1e9)]
_Size = Annotated[int, BeforeValidator(parse_size)]


def _split(names: object) -> object:
    return [*filter(None, map(str.strip, names.split(",")))] if isinstance(names, str) else names


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _RuleFields(_Table):
    options: _Count = 0
    overrun: _Count = 0
    view_bytes: _Count = 0
    init: list[_Count | str] = []
    prepare: list[_Count | str] = []
    scratch: list[_Count | str] = []
    views: list[_Count | Literal["inputs", "outputs"]] = []


class _OperatorTable(_RuleFields):
    layers: dict[str, _RuleFields] = {}
    bool: _RuleFields | None = None
    float32: _RuleFields | None = None
    int8: _RuleFields | None = None
    int16: _RuleFields | None = None
    int32: _RuleFields | None = None
    int64: _RuleFields | None = None
    uint8: _RuleFields | None = None


class _QuirkTable(_Table):
    operators: Annotated[list[str], BeforeValidator(_split)]
    verdict: Literal["refuses", "misbehaves"]
    message: str
    fix: str
    types: list[str] = []
    when: str = "always"
    certain: bool | None = None
    defect: str = "profile"


class _TimingTable(_Table):
    kernels: dict[str, _Rate]
    other_kernels: _Rate
    spread: Annotated[float, Field(ge=1, lt=1e9)]
    flash_nanoseconds: Annotated[float, Field(ge=0, lt=1e9)] | None = None
    mhz: _Rate | None = None


class _Profile(_Table):
    extends: str | None = None
    name: str | None = None
    description: str = ""
    tflm: str | None = None
    abi: str | None = None
    kernels: str | None = None
    arithmetic: str | None = None
    measured: bool = False
    ram: _Size | None = None
    flash: _Size | None = None
    mhz: Annotated[int | float, Field(gt=0, lt=1e6)] | None = None
    fpu: bool = True
    variables_apart: bool = False
    own_kernels: list[str] = []
    sizes: dict[str, _Count] = {}
    operators: dict[str, _OperatorTable] = {}
    quirks: list[_QuirkTable] = []
    timing: _TimingTable | None = None


def parse_profile(text: str, path: Path) -> Device:
    """Return the device that the text of a profile describes."""
    where = Location(str(path))
    try:
        return _device(_Profile.model_validate(tomllib.loads(text)), path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"is not valid TOML: {error}", where) from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise InputError(f"has the unknown key {key!r}", where, "See docs/devices.md") from None
        raise InputError(f"invalid key `{key}`: {first['msg']}", where) from None
    except UsageError as error:
        raise InputError(error.message, where, error.fix) from None


def _device(profile: _Profile, path: Path) -> Device:
    name = profile.name or path.stem
    base = shipped_device(profile.extends) if profile.extends else None
    build = _build(profile, base.build if base else None, name)
    listed = [*profile.own_kernels, *(name for quirk in profile.quirks for name in quirk.operators)]
    for operator in {*listed, *(n.strip() for key in profile.operators for n in key.split(","))}:
        warn_if_misspelt(operator, str(path))
    device = base or Device(name, "", build)
    if profile.measured or build.estimate != device.build.estimate:
        device = replace(device, basis=Basis.USER if profile.measured else Basis.GUESS)
    if profile.ram is not None:
        device = replace(device, whole_chip=False, largest_block=None, psram=None)
    timing = Timing(**profile.timing.model_dump()) if profile.timing else None
    keys = {"ram", "flash", "mhz", "fpu", "variables_apart"} & profile.model_fields_set
    chip = {key: getattr(profile, key) for key in keys}
    return replace(
        device, name=name, description=profile.description, build=build, timing=timing, **chip
    )


def _build(profile: _Profile, base: Build | None, name: str) -> Build:
    sizes, own = _sizes(profile, base), frozenset(profile.own_kernels)
    if base:
        origin = base
    elif profile.tflm and profile.abi and profile.kernels:
        tflm = MEASURED_TFLM if profile.tflm == MEASURED_TFLM.name else Tflm(profile.tflm, PINNED)
        origin = Build(tflm, Abi(profile.abi, sizes), REFERENCE, tflm.arithmetic, {}, ())
    else:
        raise UsageError("a profile needs `extends`, or else `tflm`, `abi` and `kernels`")
    rules = {n: replace(r, measured=False) if n in own else r for n, r in origin.rules.items()}
    for names, table in profile.operators.items():
        for operator in filter(None, map(str.strip, names.split(","))):
            change = _resolved(table.model_dump(exclude_unset=True), operator)
            layers, rule = change.pop("layers", {}), rules.get(operator, Rule())
            rules[operator] = replace(amend(rule, change), measured=profile.measured, layers=layers)
    spared = (
        replace(defect, operators=tuple(set(operator_names(defect.operators)) - own))
        for defect in origin.defects
    )
    arithmetic = profile.arithmetic or origin.arithmetic
    build = replace(
        origin,
        tflm=replace(origin.tflm, name=profile.tflm or origin.tflm.name),
        abi=replace(origin.abi, name=profile.abi or origin.abi.name, sizes=sizes),
        arithmetic=_choose("arithmetic", arithmetic, ARITHMETICS).name,
        rules=rules,
        defects=(*spared, *map(_defect, profile.quirks)),
        own_kernels=own,
    )
    kernels = profile.kernels or origin.library.name
    if kernels != origin.library.name:
        build = replace(build, library=_LIBRARIES.get(kernels, Library(kernels)))
    if profile.measured:
        return replace(build, estimate=None, promises_fit=True)
    if kernels not in ([base.library.name] if base else _LIBRARIES):
        estimate = f"the kernel library {kernels} is not modelled, and may need far more"
        return replace(build, estimate=estimate, promises_fit=False)
    if base and ((build.tflm, build.abi) == (base.tflm, base.abi) or not base.promises_fit):
        return build
    estimate = f"the profile {name} was not measured for its TFLM version and ABI"
    return replace(build, estimate=estimate)


def _choose(what: str, name: str, choices: Mapping[str, Any]) -> Any:
    if name not in choices:
        raise UsageError(f"invalid {what} {name!r}", fix=f"Use one of: {', '.join(choices)}")
    return choices[name]


def _sizes(profile: _Profile, base: Build | None) -> Sizes:
    known = {field.name: field for field in fields(Sizes)}
    for key in profile.sizes:
        _choose("key of [sizes]", key, known)
    sizes = (asdict(base.abi.sizes) if base else {}) | profile.sizes
    if missing := [key for key in known if key not in sizes]:
        raise UsageError(f"[sizes] lacks {', '.join(missing)}")
    return Sizes(**sizes)


def _resolved(table: dict[str, Any], operator: str) -> dict[str, Any]:
    """Replace the names of formulas by their functions, in a rule's table and its subtables."""
    formulas = written_for(FORMULAS, [operator])
    for key, value in table.items():
        if isinstance(value, dict):
            _resolved(value, operator)
        elif isinstance(value, list):
            what = f"formula for {operator}.{key}"
            table[key] = tuple(
                item if isinstance(item, int) or key == "views" else _choose(what, item, formulas)
                for item in value
            )
    return table


def _defect(quirk: _QuirkTable) -> Defect:
    refuses = quirk.verdict == "refuses"
    verdict = Verdict.TFLM_REFUSES if refuses else Verdict.TFLM_MISBEHAVES
    certain = refuses if quirk.certain is None else quirk.certain
    doubt = None if certain else "the profile does not call it certain"
    when = _choose("`when`", quirk.when, written_for(CONDITIONS, quirk.operators))
    said = quirk.defect, tuple(quirk.operators), quirk.message, quirk.fix
    return Defect(*said, verdict, tuple(quirk.types), when, doubt)
