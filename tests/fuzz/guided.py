"""Coverage-guided fuzzing with Atheris: python -m fuzz.guided READER FOLDER SECONDS

The corpus grows in FOLDER/READER, and an input that fails is written to FOLDER.
"""

import hashlib
import sys
import warnings
from pathlib import Path

import atheris
import numpy as np

# Writing kernels is slow when instrumented, and no file decides its branches.
with atheris.instrument_imports(
    include=["microtwin"], exclude=["microtwin.interpreter.backends.llvm"]
):
    from fuzz.readers import READERS


def main(name, folder, seconds):
    reader, corpus = READERS[name], Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    seeds = reader.seeds()
    for seed in seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    assert reader.accepts(seeds[0])  # This also compiles the kernels, before the clock runs.
    warnings.simplefilter("error")

    def mutate(data, size, seed):
        """Mostly the changes of libFuzzer; ours are wrong in several matching places."""
        rng = np.random.default_rng(seed)
        if rng.random() < 0.7:
            return atheris.Mutate(data, size)
        return reader.damage(rng, seeds[rng.integers(len(seeds))])[:size]

    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={folder}/{name}-", "-timeout=10"]
    flags += ["-rss_limit_mb=4096", "-max_len=65536", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *flags], reader.accepts, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
