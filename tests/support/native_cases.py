"""Run as a program: compares the two targets on this process's choice of processor.

The arguments are the `lanes` and `dot_bytes` that it must be found to have.
"""

import sys

from microtwin.interpreter import Interpreter
from microtwin.interpreter.backends.llvm.codegen.isa import host
from support.compare import assert_all_equal, random_runs
from support.generated import all_cases
from support.native_layers import LAYER_CASES
from support.shared import MODELS, model_path

REAL = "kws_ref_model", "vww_96_int8", "pretrainedResnet", "nano_u", "transformer_csi"

if __name__ == "__main__":
    assert sys.argv[1:] == [str(host().lanes), str(host().dot_bytes)], host()
    subjects = [(case.id, *case.build()[:2]) for case in all_cases() + LAYER_CASES if case.seed < 3]
    for name in (name for name in REAL if name in MODELS):
        subjects.append((name, model_path(name), random_runs(Interpreter(model_path(name)), 1)))
    for name, model, runs in subjects:
        native, fallback = (Interpreter(model, target=t) for t in ("native", "fallback"))
        for inputs in runs:
            assert_all_equal(native.run(*inputs), fallback.run(*inputs), name)
    print(f"{len(subjects)} models: native equals fallback on {host().cpu}")
