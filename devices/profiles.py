"""Reading and validating a user's profile. docs/devices.md describes the format."""

import tomllib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from microtwin.devices.abi import Abi, Sizes
from microtwin.devices.budgets import parse_size
from microtwin.devices.build import Basis, Build, Device
from microtwin.devices.catalog import shipped_device
from microtwin.devices.defects import Defect
from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference import REFERENCE
from microtwin.devices.reference.history import MEASURED_TFLM, PINNED, Tflm
from microtwin.devices.rules import Rule, amend, layered_rules, operator_names
from microtwin.devices.timing import Timing
from microtwin.devices.vocabulary import CONDITIONS, FORMULAS, written_for
from microtwin.interpreter import ARITHMETICS, Verdict
from microtwin.schema import InputError, Location, Op, UsageError, decode_text

_LIBRARIES = {
    "reference": REFERENCE,
    # Which of its variants this is remains unknown, so only what all of them allow is safe.
    "cmsis-nn": Library("cmsis-nn", aliasing=Aliasing(REFERENCE.aliasing.same_address)),
}
_BUILD = ("tflm", "abi", "kernels")
_TYPES = ("bool", "float32", "int8", "int16", "int32", "int64", "uint8")
_VIEW_GROUPS = {"inputs": "inputs", "outputs": "outputs"}
_VERDICTS = {"refuses": Verdict.TFLM_REFUSES, "misbehaves": Verdict.TFLM_MISBEHAVES}
_CHIP = {
    "ram": str | int,
    "flash": str | int,
    "mhz": int | float,
    "fpu": bool,
    "variables_apart": bool,
}

_PROFILE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("extends", "name", "description", *_BUILD, "arithmetic"), str),
    **_CHIP,
    **{"measured": bool, "sizes": dict, "operators": dict, "own_kernels": list, "quirks": list},
    "timing": dict,
}
_TIMING_FIELDS = {
    **dict.fromkeys(("other_kernels", "spread", "flash_nanoseconds", "mhz"), int | float),
    "kernels": dict,
}
_RULE_FIELDS = {
    **dict.fromkeys(("options", "overrun", "view_bytes"), int),
    **dict.fromkeys(("init", "prepare", "scratch", "views"), list),
}
_QUIRK_FIELDS = {
    **dict.fromkeys(("operators", "verdict", "message", "fix", "when", "defect"), str),
    **{"types": list, "certain": bool},
}


def read_profile(path: Path) -> Device:
    try:
        return parse_profile(decode_text(path.read_bytes(), Location(str(path))), path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", Location(str(path))) from None


def parse_profile(text: str, path: Path) -> Device:
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"is no TOML file: {error}", Location(str(path))) from None
    return _ProfileFile(path).read(table)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _without(defect: Defect, operators: Collection[str]) -> Defect:
    left = (name for name in operator_names(defect.operators) if name not in operators)
    return replace(defect, operators=tuple(left))


class _ProfileFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tflm_operators = {*Op.__members__, *layered_rules(*REFERENCE.rules)}

    def read(self, table: dict[str, Any]) -> Device:
        self._check("the profile", table, _PROFILE_FIELDS, () if "extends" in table else _BUILD)
        if not 0 < table.get("mhz", 1) < 1e6:
            raise self._error(f"the profile cannot have mhz = {table['mhz']!r}")
        name = table.get("name", self._path.stem)
        try:
            base = shipped_device(table["extends"]) if "extends" in table else None
            table |= {key: parse_size(table[key]) for key in ("ram", "flash") if key in table}
        except UsageError as error:
            raise self._error(str(error)) from None
        build = self._build(table, base.build if base else None, name)
        device = base or Device(name, "", build)
        if table.get("measured"):
            device = replace(device, basis=Basis.USER)
        elif base and build.estimate != base.build.estimate:
            device = replace(device, basis=Basis.GUESS)
        return replace(
            device,
            name=name,
            description=table.get("description", ""),
            build=build,
            whole_chip=device.whole_chip and "ram" not in table,
            largest_block=None if "ram" in table else device.largest_block,
            timing=self._timing(table["timing"]) if "timing" in table else None,
            **{key: table[key] for key in _CHIP if key in table},
        )

    def _timing(self, table: dict[str, Any]) -> Timing:
        self._check("[timing]", table, _TIMING_FIELDS, ("kernels", "other_kernels", "spread"))
        for key, value in (table["kernels"] | table).items():
            least = {"spread": 1, "flash_nanoseconds": 0}.get(key, 1e-9)
            if key != "kernels" and not (type(value) in (int, float) and least <= value < 1e9):
                raise self._error(f"[timing] cannot have {key} = {value!r}")
        return Timing(**table)

    def _build(self, table: dict[str, Any], base: Build | None, name: str) -> Build:
        sizes, measured = self._sizes(table.get("sizes", {}), base), table.get("measured", False)
        origin = base or self._blank(table, sizes)
        kernels = table.get("kernels", origin.library.name)
        own = frozenset(self._operators(",".join(map(str, table.get("own_kernels", ())))))
        inherited = {
            n: replace(r, measured=False) if n in own else r for n, r in origin.rules.items()
        }
        spared = (_without(defect, own) for defect in origin.defects)
        build = replace(
            origin,
            tflm=replace(origin.tflm, name=table.get("tflm", origin.tflm.name)),
            abi=replace(origin.abi, name=table.get("abi", origin.abi.name), sizes=sizes),
            arithmetic=self._choice(table, "arithmetic", ARITHMETICS) or origin.arithmetic,
            rules=self._rules(table.get("operators", {}), inherited, measured),
            defects=(*spared, *map(self._quirk, table.get("quirks", ()))),
            own_kernels=own,
        )
        if kernels != origin.library.name:
            build = replace(build, library=_LIBRARIES.get(kernels, Library(kernels)))
        if measured:
            return replace(build, estimate=None, promises_fit=True)
        if kernels not in ([base.library.name] if base else _LIBRARIES):
            estimate = f"the kernel library {kernels} is not modelled, and may need far more"
            return replace(build, estimate=estimate, promises_fit=False)
        if base and ((build.tflm, build.abi) == (base.tflm, base.abi) or not base.promises_fit):
            return build
        return replace(
            build, estimate=f"the profile {name} was not measured for its TFLM version and ABI"
        )

    @staticmethod
    def _blank(table: dict[str, Any], sizes: Sizes) -> Build:
        """What a profile starts from if it extends nothing."""
        name = table["tflm"]
        tflm = MEASURED_TFLM if name == MEASURED_TFLM.name else Tflm(name, PINNED)
        return Build(tflm, Abi(table["abi"], sizes), REFERENCE, tflm.arithmetic, {}, ())

    def _error(self, message: str) -> InputError:
        return InputError(message, Location(str(self._path)))

    def _check(
        self, what: str, table: object, types: Mapping[str, Any], required: Collection[str] = ()
    ) -> None:
        if not isinstance(table, dict):
            raise self._error(f"{what} must be a table")
        for key, value in table.items():
            if key not in types:
                raise self._error(f"{what} has the unknown key {key!r}; use: {', '.join(types)}")
            if not (_is_count(value) if types[key] is int else isinstance(value, types[key])):
                raise self._error(f"{what} cannot have {key} = {value!r}")
        if missing := [key for key in required if key not in table]:
            raise self._error(f"{what} lacks {', '.join(missing)}")

    def _choice(self, table: dict[str, Any], key: str, allowed: Collection[str]) -> str | None:
        if key in table and table[key] not in allowed:
            raise self._error(f"`{key}` must be one of: {', '.join(allowed)}")
        return table.get(key)

    def _operators(self, text: str) -> list[str]:
        """Any name may be a custom operator's, so one that is nearly TFLM's gets a warning only."""
        names = text.replace(",", " ").split()
        for name in names:
            if name not in self._tflm_operators and (meant := self._nearest(name)):
                message = f"{name} is no operator of TFLM, and is taken for a custom one"
                warnings.warn(f"{self._path}: {message}. Did you mean {meant}?", stacklevel=1)
        return names

    def _nearest(self, name: str) -> str | None:
        known = {operator.upper(): operator for operator in sorted(self._tflm_operators)}
        close = get_close_matches(name.upper(), known, 1, 0.6 if name.isupper() else 0.8)
        return known[close[0]] if close else None

    def _sizes(self, table: dict[str, int], base: Build | None) -> Sizes:
        names = [field.name for field in fields(Sizes)]
        self._check("[sizes]", table, dict.fromkeys(names, int), () if base else names)
        return Sizes(**(asdict(base.abi.sizes) if base else {}) | table)

    def _rules(
        self, table: dict[str, Any], rules: dict[str, Rule], measured: bool
    ) -> dict[str, Rule]:
        for names, entry in table.items():
            self._check(names, entry, _RULE_FIELDS | dict.fromkeys((*_TYPES, "layers"), dict))
            for name in self._operators(names):
                rule = amend(rules.get(name, Rule()), self._change(name, entry))
                for output_type in entry.keys() & _TYPES:
                    self._check(f"{name}.{output_type}", entry[output_type], _RULE_FIELDS)
                    rule = amend(rule, {output_type: self._change(name, entry[output_type])})
                layers = entry.get("layers", {})
                for form, own in layers.items():
                    self._check(f"{name}'s layer {form!r}", own, _RULE_FIELDS)
                probed = {form: self._change(name, own) for form, own in layers.items()}
                rules[name] = replace(rule, measured=measured, layers=probed)
        return rules

    def _change(self, operator: str, entry: dict[str, Any]) -> dict[str, Any]:
        change = {key: entry[key] for key in entry.keys() & _RULE_FIELDS}
        for key, value in change.items():
            if isinstance(value, list):
                named = _VIEW_GROUPS if key == "views" else written_for(FORMULAS, [operator])
                if not all(_is_count(item) or item in list(named) for item in value):
                    allowed = ", ".join(named)
                    raise self._error(f"{operator}.{key} may list only numbers and: {allowed}")
                change[key] = tuple(named.get(item, item) for item in value)
        return change

    def _quirk(self, entry: Any) -> Defect:
        self._check("a quirk", entry, _QUIRK_FIELDS, ("operators", "verdict", "message", "fix"))
        conditions = written_for(CONDITIONS, self._operators(entry["operators"]))
        self._choice(entry, "verdict", _VERDICTS)
        verdict = _VERDICTS[entry["verdict"]]
        certain = entry.get("certain", verdict == Verdict.TFLM_REFUSES)
        return Defect(
            entry.get("defect", "profile"),
            tuple(entry["operators"].replace(",", " ").split()),
            entry["message"],
            entry["fix"],
            verdict,
            tuple(map(str, entry.get("types", ()))),
            conditions[self._choice(entry, "when", conditions) or "always"],
            None if certain else "the profile does not call it certain",
        )
