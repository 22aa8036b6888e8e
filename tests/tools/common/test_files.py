"""No output destroys an input or another output, and each is what its name says."""

import os
import threading

import numpy as np
import pytest
import soundfile
from PIL import Image

from microtwin.schema import UsageError
from microtwin.tools.common.outputs import write_outputs
from microtwin.tools.inputs import InputOptions, read_inputs
from microtwin.tools.io.files import write_files
from support.cli import microtwin
from support.digits import INT8
from support.inputs import tensor
from support.programs import needs_posix


@needs_posix
@pytest.mark.parametrize("spelling", ["m.tflite", "nodir/../m.tflite", "link", "here/m.tflite"])
@pytest.mark.parametrize("command", [["memory", "--csv"], ["optimize", "-o"]])
def test_no_spelling_of_a_path_replaces_the_model(tmp_path, command, spelling):
    (model := tmp_path / "m.tflite").write_bytes(INT8.read_bytes())
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "here").symlink_to(tmp_path)
    result = microtwin(command[0], model, command[1], f"{tmp_path}/{spelling}")
    assert (result.status, "is also an input" in result.err) == (2, True)
    assert model.read_bytes() == INT8.read_bytes()


def test_two_outputs_need_two_files(tmp_path):
    result = microtwin("memory", INT8, "--html", tmp_path / "f", "--csv", f"{tmp_path}/a/../f")
    assert (result.status, "two outputs" in result.err) == (2, True)
    assert not list(tmp_path.iterdir())
    assert microtwin("memory", INT8, "--html", os.devnull, "--csv", os.devnull).status == 0


@needs_posix
def test_a_rewritten_file_keeps_its_mode(tmp_path):
    (path := tmp_path / "f").touch(0o600)
    write_files({str(path): "new"})
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@needs_posix
def test_a_named_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_files, args=[{str(pipe): "text"}])
    writer.start()
    assert pipe.read_text() == "text"
    writer.join()
    assert pipe.is_fifo()


STORED = np.arange(-120, 120, 10, dtype=np.int8)


@pytest.mark.parametrize(
    ("suffix", "shape", "runs"),
    [
        *((suffix, (1, 3, 4), 2) for suffix in ("npz", "npy", "csv")),
        *(("png", shape, 1) for shape in ((1, 4, 6), (1, 4, 6, 1), (1, 4, 2, 3), (1, 3, 4, 2))),
    ],
)
@pytest.mark.parametrize("real", [False, True])
def test_an_output_reads_back_as_an_input(tmp_path, suffix, shape, runs, real):
    output, stack = tensor(shape, "int8", 1 / 255, -128), STORED.reshape(runs, *shape)
    write_outputs(tmp_path / f"out.{suffix}", [stack], [output], real=real)
    options = InputOptions(values="quantized" if suffix == "csv" and not real else "auto")
    read_back = read_inputs([tmp_path / f"out.{suffix}"], [output], options)
    np.testing.assert_array_equal([run[0] for run in read_back], stack)


def test_a_table_holds_every_output(tmp_path):
    tensors = tensor((1, 2), "int8", 0.1), tensor((), "bool")
    write_outputs(tmp_path / "p.csv", [np.int8([[[1, -20]]]), np.array([True])], tensors, real=True)
    assert (tmp_path / "p.csv").read_text() == "output_0[0],output_0[1],output_1[0]\n0.1,-2.0,1\n"


@pytest.mark.parametrize(("type", "scale"), [("int16", None), ("int8", 1 / 32768)])
def test_runs_follow_each_other_in_a_sound(tmp_path, type, scale):
    stack = STORED.astype(type).reshape(2, 1, 12)
    write_outputs(tmp_path / "a.wav", [stack], [tensor((1, 12), type, scale)], sample_rate=8000)
    sound, rate = soundfile.read(tmp_path / "a.wav")
    assert (rate, (sound * 32768).tolist()) == (8000, STORED.tolist())


def test_shades_beyond_white_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="1 values.*from 0 to 1.1"):
        write_outputs(tmp_path / "a.png", [np.float32([[[0, 0.2], [1, 1.1]]])], [tensor((2, 2))])
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[0, 51], [255, 255]]


@pytest.mark.parametrize(
    ("name", "shapes", "runs", "message"),
    [
        ("a.jpg", [(2, 2)], 1, "cannot be written as .jpg"),
        ("a.npy", [(2,), (2,)], 1, "only one output"),
        ("a.png", [(1, 10)], 1, "only one image"),
        ("a.png", [(2, 2)], 3, "each of 3 runs"),
        ("a.wav", [(1, 49, 40)], 1, "only a row of samples"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, shapes, runs, message):
    stacks = [np.zeros((runs, *shape), np.float32) for shape in shapes]
    with pytest.raises(UsageError, match=message):
        write_outputs(tmp_path / name, stacks, list(map(tensor, shapes)))
    assert not list(tmp_path.iterdir())
