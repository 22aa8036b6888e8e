"""The three levels, and the record of its assumptions that an optimised file carries.

docs/optimize.md gives the record's layout.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from microtwin.schema import Location, Model, ModelError

ASSUMPTIONS = "MicrotwinPlanAssumptions"

_VERSION = 1
_HEADER_BYTES = 4
_REFERENCE = "reference"


class Level(IntEnum):
    PACK = 1
    INPLACE = 2
    OVERLAP = 3


@dataclass(frozen=True, slots=True)
class Assumptions:
    level: Level
    kept: frozenset[int]
    kernels: str = _REFERENCE
    """The library that it was made for."""
    build: str = ""
    origins: Mapping[int, int] = field(default_factory=dict)
    """For a rewritten model: {index: index in the original} of the activations that both have."""


def encode_assumptions(model: Model, assumptions: Assumptions) -> bytes:
    bits = [tensor.index in assumptions.kept for tensor in model.main.tensors]
    packed = np.packbits(np.array(bits, bool), bitorder="little").tobytes()
    details = [assumptions.kernels, assumptions.build, sorted(assumptions.origins.items())]
    text = json.dumps(details, separators=(",", ":"))
    return bytes((_VERSION, assumptions.level, 0, 0)) + packed + text.encode()


def read_assumptions(model: Model) -> Assumptions | None:
    data = model.metadata.get(ASSUMPTIONS)
    if data is None:
        return None
    message = f"its {ASSUMPTIONS} metadata is damaged, or from a newer microtwin"
    damaged = ModelError(message, Location(model.source))
    if len(data) < _HEADER_BYTES or data[0] != _VERSION or data[1] not in tuple(Level):
        raise damaged
    count = len(model.main.tensors)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)[_HEADER_BYTES:], None, count, "little")
    level, kept = Level(data[1]), frozenset(np.flatnonzero(bits).tolist())
    text = bytes(data[_HEADER_BYTES + (count + 7) // 8 :])
    try:
        kernels, build, origins = json.loads(text) if text else (_REFERENCE, "", ())
        pairs = {int(new): int(old) for new, old in origins}
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    return Assumptions(level, kept, str(kernels), str(build), pairs)


def recorded_origins(model: Model) -> Mapping[int, int]:
    """Return the origins that a rewritten model records. The audit reports a damaged record."""
    try:
        assumptions = read_assumptions(model)
    except ModelError:
        return {}
    return assumptions.origins if assumptions else {}
