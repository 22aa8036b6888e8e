"""The build that a pair of versions of esp-tflite-micro and ESP-NN makes, and how sure it is."""

import re
from dataclasses import replace
from datetime import date

from microtwin.devices.abi import ESP_IDF
from microtwin.devices.build import Basis, Build, assemble
from microtwin.devices.esp_nn.cycles import cycle_formula
from microtwin.devices.esp_nn.defects import convolves_in_plain_c, esp_defects
from microtwin.devices.esp_nn.kernels import EspVariant, Version, allocation_rules
from microtwin.devices.esp_nn.newest import newest_rules
from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference.access_order import is_same_address_safe
from microtwin.devices.reference.history import Tflm
from microtwin.schema import Op

NAMED_VERSIONS = {"": "1.4.0+1.2.3", "esphome": "1.3.3+1.1.2", "arduino": "1.3.7+1.2.3"}

_SYNCED = {
    "1.0.0": date(2023, 8, 22),
    "1.1.0": date(2023, 10, 3),
    "1.3.0": date(2024, 5, 6),
    "1.3.1": date(2024, 6, 3),
    "1.3.2": date(2024, 10, 15),
    "1.3.3": date(2025, 1, 16),
    "1.3.4": date(2025, 9, 1),
    "1.3.5": date(2025, 11, 17),
    "1.3.7": date(2026, 5, 11),
    "1.3.8": date(2026, 7, 15),
}
"""The day of the upstream TFLM that esp-tflite-micro holds, from each release on."""
KNOWN_WRAPPERS = tuple(_SYNCED)

_OPERATORS = (
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D),
    *(Op.SOFTMAX, Op.ADD, Op.MUL),
)
_NEWEST_WRAPPERS: Version = (1, 4, 0)
_NEWEST: Version = (1, 2, 3)
_MEASURED_WRAPPERS = {"1.3.3", "1.3.4", "1.3.5", "1.3.7", "1.4.0"}
_MEASURED_PAIRS: dict[EspVariant, set[tuple[str, str]]] = {
    "ansi": {("1.4.0", "1.2.3")},
    "generic": {("1.4.0", "1.2.3"), ("1.3.3", "1.1.2")},
    "p4": {("1.4.0", "1.2.3"), ("1.4.0", "1.1.2"), ("1.3.3", "1.1.2")},
    "s3": {
        *(("1.4.0", version) for version in ("1.2.3", "1.2.1", "1.2.0", "1.1.2")),
        *(("1.3.5", "1.1.2"), ("1.3.3", "1.1.2"), ("1.3.3", "1.2.1")),
    },
}


def measured_versions(variant: str) -> list[str]:
    """Return the pairs that were run, newest first, as they follow the @ in a name."""
    pairs = (pair for name, pairs in _MEASURED_PAIRS.items() if name == variant for pair in pairs)
    return sorted(map("+".join, pairs), reverse=True)


def release_of(text: str) -> str:
    """Return a version without the revision of its packaging, as in 1.3.3~1 or 1.3.3.1."""
    match = re.fullmatch(r"v?(\d{1,4}\.\d{1,4}\.\d{1,4})(?:[~.]\d+)?", text)
    return match[1] if match else text


def _numbers(release: str) -> Version:
    """Return a release's numbers. Anything else, such as a commit, counts as the latest."""
    match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", release)
    return tuple(map(int, match.groups())) if match else (10_000,)


def esp_build(
    variant: EspVariant, wrappers_release: str, release: str, chip: str = "esp32"
) -> tuple[Build, Basis, tuple[str, ...]]:
    """Return the build, what its arena figures rest on, and notes for its users."""
    wrappers, version = _numbers(wrappers_release), _numbers(release)
    earlier = (day for since, day in _SYNCED.items() if _numbers(since) <= wrappers)
    synced = max(earlier, default=min(_SYNCED.values()))
    library = replace(_library(chip, variant, version, wrappers), version=release)
    is_later = wrappers > _NEWEST_WRAPPERS or version > _NEWEST
    tflm = Tflm(f"esp-tflite-micro {wrappers_release}", synced)
    build = assemble(tflm, ESP_IDF, library)
    names, pairs = (tflm.name, f"ESP-NN {release}"), _MEASURED_PAIRS[variant]
    known = wrappers_release in _MEASURED_WRAPPERS, release in {pair[1] for pair in pairs}
    unknown = " and ".join(name for name, seen in zip(names, known, strict=True) if not seen)
    note = f"with {tflm.name}, this ESP-NN takes CONV_2D for grouped and runs it in plain C"
    is_slow = variant in ("generic", "s3") and convolves_in_plain_c(version, wrappers)
    notes = (f"{note}. Update esp-tflite-micro to 1.3.7",) if is_slow else ()
    if (wrappers_release, release) in pairs:
        return build, Basis.EMULATOR, notes
    if not unknown:
        estimate = f"{' and '.join(names)} were each measured, but not together"
        return replace(build, estimate=estimate), Basis.SOURCE, notes
    estimate = f"{unknown} {'was' if any(known) else 'were'} not measured, and may need more"
    if version > _NEWEST:
        estimate += " than the newest source that could be read"
    build = replace(build, estimate=estimate, promises_fit=False)
    return build, Basis.GUESS if is_later else Basis.SOURCE, notes


def _library(chip: str, variant: EspVariant, version: Version, wrappers: Version) -> Library:
    rules = [allocation_rules(variant, version, wrappers)]
    if version > _NEWEST:
        variant = "mac16" if (chip, variant) == ("esp32", "generic") else variant
        rules.append(newest_rules(variant, wrappers > _NEWEST_WRAPPERS))
    library = Library(
        "esp-nn",
        _OPERATORS,
        variant,
        rules=tuple(rules),
        defects=tuple(esp_defects(variant, version, wrappers)),
        lifts=frozenset({"dense-no-bias-int16"}),
        # Its ADD and MUL read each element before they write it, and leave broadcasts to TFLM.
        aliasing=Aliasing(is_same_address_safe),
        cycles=cycle_formula(chip, variant, version),
    )
    if wrappers <= _NEWEST_WRAPPERS and version <= _NEWEST:
        return library
    # Later releases replace more operators, so nothing is known to be safe or certain.
    later = "it was found in an earlier release, and this one may have fixed it"
    defects = (replace(defect, doubt=later) for defect in library.defects)
    return replace(library, operators=None, defects=tuple(defects), aliasing=Aliasing())
