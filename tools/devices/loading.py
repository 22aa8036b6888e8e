"""Reading and validating device profiles."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, fields, replace
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from microtwin.interpreter import Verdict
from microtwin.schema import InputError, Location, UsageError
from microtwin.tools.devices.formulas import FORMULAS
from microtwin.tools.devices.profile import Device, Quirk, Rule, Sizes
from microtwin.tools.devices.quirks import CONDITIONS

DEFAULT_DEVICE = "cortex-m4"
DeviceSource = str | os.PathLike[str] | Device | None
"""A shipped profile's name, a profile's path, or None for the default."""

_SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_LIBRARIES = ("reference", "cmsis-nn")
_BUILD = ("tflm", "abi", "kernels")
_TYPES = ("bool", "float32", "int8", "int16", "int32", "int64", "uint8")
_VIEW_GROUPS = ("inputs", "outputs")

_PROFILE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("extends", "name", "description", *_BUILD), str),
    **dict.fromkeys(("ram", "flash"), str | int),
    **{"measured": bool, "sizes": dict, "operators": dict, "quirks": list},
}
_RULE_FIELDS = {
    **dict.fromkeys(("options", "overrun"), int),
    **dict.fromkeys(("init", "prepare", "scratch", "views"), list),
}
_QUIRK_FIELDS = {
    **dict.fromkeys(("operators", "verdict", "message", "fix", "when"), str),
    "types": list,
}


def list_devices() -> list[str]:
    """The names of the shipped profiles."""
    return sorted(_SHIPPED)


def load_device(source: DeviceSource = None) -> Device:
    if isinstance(source, Device):
        return source
    if source is None or source in _SHIPPED:
        return _load_shipped(DEFAULT_DEVICE if source is None else source)
    if Path(source).suffix != ".toml" and not os.path.isfile(source):  # noqa: PTH113 (never raises)
        raise UsageError(
            f"unknown device {str(source)!r}",
            fix=f"Use {', '.join(list_devices())} or a profile's .toml file. "
            "Other kernel libraries, such as ESP-NN, are not modelled",
        )
    return _ProfileFile(Path(source)).read()


def parse_size(size: str | int) -> int:
    """Bytes from 4096, "256K", "1.5 MiB" or "0x8000". K is 1,024, as in linker scripts."""
    text = str(size).strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,12}", text):
        return int(text, 16)
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])i?)?b?", text)
    if not match:
        raise UsageError(f"{size!r} is no size", fix="Write bytes, or a size such as 256K or 1.5M")
    return int(Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " "))


@cache
def _load_shipped(name: str) -> Device:
    return _ProfileFile(_SHIPPED[name]).read()


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


class _ProfileFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Device:
        table = self._parse()
        self._check("the profile", table, _PROFILE_FIELDS, () if "extends" in table else _BUILD)
        if table.get("extends", DEFAULT_DEVICE) not in _SHIPPED:
            raise self._error(f"`extends` must be one of: {', '.join(list_devices())}")
        base = _load_shipped(table["extends"]) if "extends" in table else None
        measured = table.get("measured", False)
        build = {key: table[key] if key in table else getattr(base, key) for key in _BUILD}
        sizes = self._sizes(table.get("sizes", {}), base)
        same_build = (
            base and sizes == base._sizes and all(build[k] == getattr(base, k) for k in _BUILD)
        )
        return Device(
            name=table.get("name", self._path.stem),
            description=table.get("description", ""),
            ram=self._budget(table.get("ram")),
            flash=self._budget(table.get("flash")),
            modelled=measured or build["kernels"] in ([base.kernels] if base else _LIBRARIES),
            measured=measured or bool(same_build),
            _sizes=sizes,
            _rules=self._rules(table.get("operators", {}), base._rules if base else {}, measured),
            _quirks=(*(base._quirks if base else ()), *map(self._quirk, table.get("quirks", ()))),
            **build,
        )

    def _parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._path.read_text("utf-8-sig"))
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise self._error(f"is no TOML file: {error}") from None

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

    def _budget(self, size: str | int | None) -> int | None:
        try:
            return None if size is None else parse_size(size)
        except UsageError as error:
            raise self._error(str(error)) from None

    def _sizes(self, table: dict[str, int], base: Device | None) -> Sizes:
        names = [field.name for field in fields(Sizes)]
        self._check("[sizes]", table, dict.fromkeys(names, int), () if base else names)
        return Sizes(**(asdict(base._sizes) if base else {}) | table)

    def _rules(
        self, table: dict[str, Any], inherited: Mapping[str, Rule], measured: bool
    ) -> dict[str, Rule]:
        rules = dict(inherited)
        for names, entry in table.items():
            self._check(names, entry, _RULE_FIELDS | dict.fromkeys(_TYPES, dict))
            for name in _names(names):
                rule = rules.get(name, Rule())
                variants = dict(rule.variants)
                for type_name in entry.keys() & _TYPES:
                    self._check(f"{name}.{type_name}", entry[type_name], _RULE_FIELDS)
                    changes = self._rule_fields(name, entry[type_name])
                    variants[type_name] = {**variants.get(type_name, {}), **changes}
                changes = self._rule_fields(name, entry)
                rules[name] = replace(rule, measured=measured, variants=variants, **changes)
        return rules

    def _rule_fields(self, operator: str, entry: dict[str, Any]) -> dict[str, Any]:
        formulas = _applicable(FORMULAS, [operator])
        found = {key: entry[key] for key in entry.keys() & _RULE_FIELDS}
        for key, value in found.items():
            if isinstance(value, list):
                found[key], names = tuple(value), _VIEW_GROUPS if key == "views" else formulas
                if not all(_is_count(item) or item in names for item in value):
                    allowed = ", ".join(names)
                    raise self._error(f"{operator}.{key} may list only numbers and: {allowed}")
        return found

    def _quirk(self, entry: Any) -> Quirk:
        self._check("a quirk", entry, _QUIRK_FIELDS, ("operators", "verdict", "message", "fix"))
        operators = _names(entry["operators"])
        verdicts = {"refuses": Verdict.TFLM_REFUSES, "misbehaves": Verdict.TFLM_MISBEHAVES}
        for key, allowed in (("verdict", verdicts), ("when", _applicable(CONDITIONS, operators))):
            if key in entry and entry[key] not in allowed:
                raise self._error(f"a quirk's `{key}` must be one of: {', '.join(allowed)}")
        return Quirk(
            tuple(operators),
            verdicts[entry["verdict"]],
            entry["message"],
            entry["fix"],
            tuple(map(str, entry.get("types", ()))),
            entry.get("when", "always"),
        )


def _applicable(
    table: Mapping[str, tuple[Collection[str], Callable[..., object]]], operators: Collection[str]
) -> list[str]:
    """The entries that are written for all of these operators, or for any operator."""
    return [name for name, (known, _) in table.items() if not known or set(operators) <= set(known)]
