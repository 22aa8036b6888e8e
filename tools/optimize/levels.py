"""The three levels, and the record of its assumptions that an optimised file carries.

The record is a metadata entry: a version byte, the level, two zero bytes, then a bit for each
tensor of the main subgraph, lowest first, set if the plan keeps that tensor. Its size never changes
for a model, so optimising again overwrites it.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from microtwin.schema import Location, Model, ModelError

ASSUMPTIONS = "MicrotwinPlanAssumptions"
REFERENCE_KERNELS = "reference"

_VERSION = 1
_HEADER_BYTES = 4


class Level(IntEnum):
    PACK = 1
    INPLACE = 2
    OVERLAP = 3


SAFE_FOR = {
    Level.PACK: "every kernel library",
    Level.INPLACE: "the reference kernels and CMSIS-NN",
    Level.OVERLAP: "the reference kernels only",
}


@dataclass(frozen=True, slots=True)
class Assumptions:
    level: Level
    kept: frozenset[int]


def encode_assumptions(model: Model, assumptions: Assumptions) -> bytes:
    bits = [tensor.index in assumptions.kept for tensor in model.main.tensors]
    packed = np.packbits(np.array(bits, bool), bitorder="little")
    return bytes((_VERSION, assumptions.level, 0, 0)) + packed.tobytes()


def read_assumptions(model: Model) -> Assumptions | None:
    data = model.metadata.get(ASSUMPTIONS)
    if data is None:
        return None
    if len(data) < _HEADER_BYTES or data[0] != _VERSION or data[1] not in tuple(Level):
        message = f"its {ASSUMPTIONS} metadata is damaged, or from a newer microtwin"
        raise ModelError(message, Location(model.source))
    stored = np.frombuffer(data, np.uint8)[_HEADER_BYTES:]
    bits = np.unpackbits(stored, count=len(model.main.tensors), bitorder="little")
    return Assumptions(Level(data[1]), frozenset(np.flatnonzero(bits).tolist()))
