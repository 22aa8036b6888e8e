"""Seeded mutations under a memory and a time limit: python -m fuzz.seeded READER FIRST COUNT

Prints one line for each kind of fault, then how many mutants the reader accepted.
"""

import faulthandler
import resource
import sys
import traceback
import warnings

import numpy as np

from fuzz.readers import READERS

MEMORY_BYTES = 4 << 30
SECONDS = 10


def mutant(reader, seeds, number):
    rng = np.random.default_rng(number)
    return reader.damage(rng, seeds[rng.integers(len(seeds))])


def main(name, first, count):
    reader = READERS[name]
    seeds = reader.seeds()
    assert reader.accepts(seeds[0])  # This also compiles the kernels, before the clock runs.
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    places, accepted = set(), 0
    for number in range(first, first + count):
        data = mutant(reader, seeds, number)
        print(f"mutant {number}", end="\r", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            accepted += reader.accepts(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            *_, frame = (frame for frame in frames if "site-packages" not in frame.filename)
            if (place := f"{frame.filename}:{frame.lineno}") not in places:
                places.add(place)
                print(f"mutant {number}: {place}: {error!r:.200}", flush=True)
        faulthandler.cancel_dump_traceback_later()
    print(accepted)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
