import runpy
import shutil
import subprocess

import numpy as np
import pytest

from microtwin.interpreter import Interpreter, load_plugin
from support.builder import Builder
from support.cli import microtwin
from support.compare import random_runs
from support.extension_models import FOLDER, MAKERS
from support.shared import ROOT

DIGITS = ROOT / "examples" / "digits" / "digits_int8.tflite"


@pytest.fixture(params=["static", "dynamic"])
def allocator(request):
    return request.param


@pytest.mark.parametrize("make", MAKERS)
def test_committed_models_are_current(make):
    assert (FOLDER / f"{make.__name__}.tflite").read_bytes() == make()


def test_function(allocator, capsys):
    script = runpy.run_path(FOLDER / "soft_clip.py", run_name="__main__")
    assert capsys.readouterr().out == "[[-114  -64    0   96]]\n"
    interpreter = Interpreter(FOLDER / "soft_clip.tflite", allocator=allocator)
    interpreter.register_custom_op("SoftClip", script["soft_clip"])
    assert interpreter.run([[16, -48, 112, 0]])[0].tolist() == [[64, -96, 112, 0]]


@pytest.mark.parametrize("inplace", [False, True])
def test_stateful_plugin(allocator, inplace):
    load_plugin(FOLDER / "moving_average.py")
    model = FOLDER / "moving_average.tflite"
    interpreter = Interpreter(model, allocator=allocator, inplace=inplace)
    for _ in range(2):
        means = [interpreter.run(np.full((1, 4), x))[0][0, 0] for x in (3.0, 5.0, 10.0, 0.0)]
        assert means == [3, 4, 6, 5]
        interpreter.reset()
    assert interpreter.is_stateful
    assert interpreter.arena_bytes == (16 if inplace else 32)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_c_kernel(allocator, tmp_path):
    plugin = shutil.copy(FOLDER / "dead_zone.py", tmp_path)
    flags = "-shared", "-fPIC", "-std=c99", "-Wall", "-Wextra", "-Werror"
    source = FOLDER / "dead_zone.c"
    subprocess.run(["cc", *flags, source, "-o", tmp_path / "dead_zone.so"], check=True)
    np.save(tmp_path / "in.npy", np.array([[-20, -19, 19, 127]], np.int8))
    arguments = FOLDER / "dead_zone.tflite", tmp_path / "in.npy", "-o", tmp_path / "out.npz"
    result = microtwin("run", *arguments, "--plugin", plugin, "--allocator", allocator)
    assert result.status == 0, result.err
    assert np.load(tmp_path / "out.npz")["output_0"].tolist() == [[-20, 0, 0, 127]]


def test_convolution_target(allocator):
    load_plugin(FOLDER / "float_rescale.py")
    exact = Interpreter(DIGITS, target="fallback")
    accelerated = Interpreter(DIGITS, target="float-rescale", allocator=allocator)
    first = next(op for op in exact.model.main.operators if op.name == "CONV_2D").outputs[0]
    errors = [
        accelerated.trace(x)[first].astype(int) - exact.trace(x)[first]
        for x in random_runs(exact, 20)
    ]
    assert np.abs(errors).max() == 1


def test_inspect_shows_the_target():
    plugin = FOLDER / "float_rescale.py"
    shown = microtwin("inspect", DIGITS, "--plugin", plugin, "--target", "CONV_2D=float-rescale")
    lines = [line for line in shown.out.splitlines() if "float-rescale" in line]
    assert lines
    assert all(" CONV_2D " in line for line in lines)


def test_convolution_target_declines_floats():
    load_plugin(FOLDER / "float_rescale.py")
    b = Builder()
    operands = [b.input((1, 1, 1, 1)), b.constant([[[[2]]]], "float32"), None]
    b.op("CONV_2D", operands, [b.output((1, 1, 1, 1))], stride_h=1, stride_w=1)
    assert Interpreter(b.build(), target="float-rescale").run([[[[0.25]]]])[0].item() == 0.5
