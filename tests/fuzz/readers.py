"""For each reader: sound files to start from, and what must give a result or a MicrotwinError."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fuzz import input_files as files
from fuzz.envelopes import damaged_archive, damaged_log, signed
from fuzz.mutations import damaged_bytes, damaged_model
from microtwin.interpreter import Interpreter, MicrotwinError
from microtwin.schema import load_model
from microtwin.tools.check import check_model
from microtwin.tools.export import export_firmware
from microtwin.tools.golden import check_golden, check_log, load_golden, record_golden, save_golden
from microtwin.tools.golden.device_log import checksum
from microtwin.tools.golden.storage import golden_id
from microtwin.tools.memory import measure_memory
from support.builder import random_values
from support.c_source import elements, xxd
from support.compare import random_runs
from support.digits import INT8
from support.generated import all_cases
from support.networks import chain, lstm_network
from support.shared import ROOT


@dataclass
class Reader:
    seeds: Callable
    read: Callable
    damage: Callable = damaged_bytes

    def accepts(self, data):
        with suppress(MicrotwinError):
            self.read(data)
            return True
        return False


def model_seeds():
    examples = [path.read_bytes() for path in sorted(ROOT.glob("examples/digits/*.tflite"))]
    return examples * 20 + [case.build()[0] for case in all_cases() if case.seed == 0]


def run_model(data):
    model = load_model(data)
    check_model(model, "cortex-m4-cmsis-nn", max_ms=1, mhz=64)
    measure_memory(model)
    rng = np.random.default_rng(0)
    fallback = Interpreter(model, target="fallback", allocator="dynamic", inplace=True)
    fallback.prepare()
    inputs = [random_values(rng, tensor.shape, tensor.type) for tensor in fallback.inputs]
    for interpreter in (fallback, Interpreter(model, target="native")):
        with suppress(MicrotwinError):
            interpreter.run(*inputs)


def c_array_seeds():
    model = chain("ab")
    declaration = b"/* A */ namespace n { alignas(8) const char m[SIZE] PROGMEM = {%s}; } // B"
    words = ", ".join(map(hex, np.frombuffer(model, "<u4").tolist()))
    return [
        xxd(model).encode(),
        declaration % elements(model, str).encode(),
        b"const uint32_t m[] __attribute__((aligned(8))) = {%s};" % words.encode(),
        elements(model).encode(),
        b"const float x[2][3] = {{1.f, -2, 3e-1}, {4, 5, 0x6}};",
    ]


def read_c_array(data):
    files.any_of(lambda: load_model(data), files.as_input(files.saved(data, "x.c"), files.INT8))


@cache
def subjects():
    """Models with their goldens: plain, stateful and quantised."""
    models = chain("abc"), lstm_network(), INT8.read_bytes()
    runs = (random_runs(Interpreter(model), 2) for model in models)
    return [(m, record_golden(m, x, layers=True)) for m, x in zip(models, runs, strict=True)]


def golden_seeds():
    with TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(subjects()))]
        for path, (_, golden) in zip(paths, subjects(), strict=True):
            save_golden(golden, path)
        return [path.read_bytes() for path in paths]


def check_any_model(data):
    golden = load_golden(data)
    for model, _ in subjects():
        with suppress(MicrotwinError):
            str(check_golden(Interpreter(model, target="fallback"), golden))
            export_firmware([model], "cortex-m4", golden=golden)


def log_seeds():
    """A passing log, and one with a wrong layer and output."""
    golden, logs = subjects()[0][1], []
    for wrong in (0, 1):
        lines = ["begin 0 0 net"]
        for run in range(golden.runs):
            values = [layer[run] + np.float32(wrong) for layer in golden.layers]
            lines += (f"layer {run} {n} {checksum(x):08x}" for n, x in enumerate(values))
            lines.append(f"output {run} 0 {zlib.crc32(values[-1]):08x}")
            lines += [f"data {run} 0 {values[-1].tobytes().hex()}"] * wrong
        numbered = enumerate([*lines, "end 2 0 PASS"])
        logs.append(
            signed("".join(f"MTG1 {golden_id(golden)} {n} {x} *\r\n" for n, x in numbered).encode())
        )
    return logs


def read_log(data):
    model, golden = subjects()[0]
    str(check_log(data, golden, model=model))


READERS = {
    "model": Reader(model_seeds, run_model, damaged_model),
    "c_array": Reader(c_array_seeds, read_c_array),
    "golden": Reader(golden_seeds, check_any_model, damaged_archive),
    "log": Reader(log_seeds, read_log, damaged_log),
    "table": Reader(files.table_seeds, files.read_table, files.damaged_text),
    "truth": Reader(files.truth_seeds, files.read_truth, files.damaged_text),
    "npy": Reader(files.array_seeds, files.read_array, files.damaged_array),
    "picture": Reader(files.picture_seeds, files.read_picture),
    "clip": Reader(files.clip_seeds, files.read_clip),
}
