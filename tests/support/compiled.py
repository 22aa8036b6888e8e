"""Building a compiled model with the host's compiler, and comparing it with the interpreter."""

import atexit
import os
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from microtwin.codegen import Target, compile_graph, graph_for_compiling
from microtwin.codegen.lowering import natural_row
from microtwin.interpreter import Interpreter
from microtwin.schema import DEFAULT_LIMITS, load_model
from support.compare import assert_all_equal, assert_equal

STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
SANITIZED = "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
OPTIMIZED = ("-O2",)


@dataclass
class Run:
    status: int = 0
    outputs: list = field(default_factory=list)
    tensors: dict = field(default_factory=dict)
    costs: bytes = b""
    """The counters of an emulated core."""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, f"status {result.returncode}: {result.stderr.decode()[:3000]}"
    return result.stdout


@cache
def _driver(compiler, flags, input_rows):
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    source, defines = Path(__file__).with_name("host_driver.c"), ["-DINPUT_ROWS"] * input_rows
    call(compiler, *flags, *defines, "-c", source, "-o", folder / "driver.o")
    return folder / "driver.o"


def compiled(model, target=None, arithmetic="tflm", **options):
    graph = graph_for_compiling(load_model(model), arithmetic, DEFAULT_LIMITS)
    return compile_graph(graph, "net", target or Target(), **options)


def script_of(program, runs, resets=()):
    """Return what a driver reads: the sizes, then each run's inputs."""
    inputs = [x.tensor for x in program.lowered.inputs]
    outputs = [x.tensor for x in program.lowered.outputs]
    numbers = [program.arena, len(runs), len(inputs), len(outputs)]
    numbers += [n for t in inputs for n in (t.nbytes, natural_row(t.shape) * t.dtype.itemsize)]
    script = np.array([*numbers, *(t.nbytes for t in outputs)], np.int32).tobytes()
    for number, values in enumerate(runs):
        script += struct.pack("i", number in resets)
        script += b"".join(
            np.asarray(v, t.dtype).tobytes() for v, t in zip(values, inputs, strict=True)
        )
    return script


def run_on_host(program, runs, *, compiler="cc", flags=SANITIZED, extra="", resets=()):
    """Return a `Run` for each list of inputs, with every layer that the program keeps."""
    with tempfile.TemporaryDirectory() as folder:
        files = program.files(trace=True)
        files["net.c"] += extra
        for name, text in files.items():
            Path(folder, name).write_text(text)
        driver = _driver(compiler, flags, program.input_rows)
        call(compiler, *STRICT, *flags, "net.c", driver, "-lm", "-o", "net", cwd=folder)
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        printed = call(
            Path(folder, "net"),
            input=script_of(program, runs, resets),
            env=environment,
            timeout=300,
        )
    results, _ = parse_records(printed, program, 2 * len(runs))
    for plain, traced in zip(results[::2], results[1::2], strict=True):
        assert plain.status == traced.status
        assert [x.tobytes() for x in plain.outputs] == [x.tobytes() for x in traced.outputs]
    return results[1::2]


def parse_records(printed, program, count):
    """Return up to `count` runs from a driver's records, and the records that follow them."""
    tensors, outputs = program.graph.model.main.tensors, [x.tensor for x in program.lowered.outputs]

    def array(data, tensor):
        return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)

    at, runs, run, pieces = 0, [], Run(), {}
    while at < len(printed) and len(runs) < count:
        index, offset, size = struct.unpack_from("3i", printed, at)
        data, at = printed[at + 12 : at + 12 + size], at + 12 + size
        if index >= 0:
            assert offset == len(pieces.setdefault(index, bytearray()))
            pieces[index] += data
        elif index == -2:
            run.outputs.append(array(data, outputs[offset]))
        elif index == -3:
            run.costs = bytes(data)
        else:
            run.status = offset
            run.tensors = {} if offset else {i: array(x, tensors[i]) for i, x in pieces.items()}
            runs.append(run)
            run, pieces = Run(), {}
    return runs, printed[at:]


def assert_runs_equal(program, reference, runs, results):
    """Each output and each layer that was reported equals the interpreter's."""
    tracer = reference.clone()
    for number, (inputs, found) in enumerate(zip(runs, results, strict=True)):
        assert found.status == 0
        expected = tracer.trace(*inputs)
        assert found.tensors.keys() >= {t.index for t in program.traced} & expected.keys()
        for index, values in found.tensors.items():
            if index not in reference.graph.model.main.inputs:
                assert_equal(values, expected[index], f"compiled, run {number}, tensor {index}")
        assert_all_equal(found.outputs, reference.run(*inputs), f"compiled, run {number}")


def assert_compiles_exactly(model, runs, *, compiler="cc", flags=SANITIZED, **options):
    """Return the program, once it has equalled the interpreter over consecutive runs."""
    program = compiled(model, **options)
    results = run_on_host(program, runs, compiler=compiler, flags=flags)
    reference = Interpreter(model, target="fallback", arithmetic=options.get("arithmetic", "tflm"))
    assert_runs_equal(program, reference, runs, results)
    return program


def assert_refusal_is_allowed(error):
    """Only control flow, signal operators, hybrid weights, rare types and run-time shapes go."""
    for finding in error.findings:
        is_signal = finding.location.opcode.startswith("Signal")
        kinds = "control flow", "hybrid", "float16", "float64", "uint64", "computed at run time"
        assert finding.fix and (is_signal or any(k in finding.message for k in kinds)), finding
