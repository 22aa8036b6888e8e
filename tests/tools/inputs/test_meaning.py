"""A file's form is detected. Its meaning comes from the user, the file or the model."""

import json

import flatbuffers
import numpy as np
import pytest
from PIL import Image

from microtwin import run_model
from microtwin.schema import Editor, InputError, UsageError, load_model, write_model
from microtwin.tools.inputs import InputOptions, read_labels
from support.builder import Builder
from support.cli import microtwin
from support.inputs import read, tensor

PIXELS = np.uint8([[0, 51], [204, 255]])


@pytest.fixture
def image(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    return tmp_path / "x.png"


def passing(quantized=None):
    """A float model that gives its input back, perhaps after quantising it."""
    b = Builder()
    if quantized:
        b.op("QUANTIZE", [b.input((1, 2, 2, 1))], [b.output((1, 2, 2, 1), "int8", *quantized)])
    else:
        b.op("RESHAPE", [b.input((1, 2, 2, 1))], [b.output((4,))])
    return b.build()


def metadata(mean, std):
    """TensorFlow Lite's model metadata, with nothing but the first input's normalisation."""
    b = flatbuffers.Builder()

    def table(slots, kind=None):
        b.StartObject(5)
        for slot, offset in slots.items():
            b.PrependUOffsetTRelativeSlot(slot, offset, 0)
        if kind:
            b.PrependUint8Slot(0, kind, 0)
        return b.EndObject()

    def holding(slot, child):
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(child)
        return table({slot: b.EndVector()})

    options = table({i: b.CreateNumpyVector(np.float32([x])) for i, x in enumerate((mean, std))})
    b.Finish(holding(3, holding(2, holding(4, table({1: options}, kind=1)))), b"M001")
    return bytes(b.Output())


@pytest.mark.parametrize(
    "wanted",
    [
        tensor((2, 2)),
        tensor((2, 2), "int8", 0.018658, -14),  # Normalised as for ImageNet.
        tensor((2, 2), "int8", 1 / 127),  # Symmetric, so that 0 to 1 looks like -1 to 1.
        tensor((2, 2), "int16", 1 / 32767),
    ],
)
def test_pixels_need_their_range_where_nothing_shows_it(image, wanted):
    with pytest.raises(InputError, match=r"--pixel-range 0,1.*--mean and --std"):
        read(image, wanted)
    given = read(image, wanted, pixel_range=(-1, 1))
    np.testing.assert_array_equal(given, read(image, wanted, mean=(127.5,), std=(127.5,)))


@pytest.mark.parametrize(
    ("scale", "zero_point"), [(1 / 255, -128), (2 / 255, -1), (2 / 255, 0), (1 / 128, 0), (1, -128)]
)
def test_a_scale_that_shows_a_usual_range_gives_the_firmwares_integers(image, scale, zero_point):
    found = read(image, tensor((2, 2), "int8", scale, zero_point))
    np.testing.assert_array_equal(found, [PIXELS - 128.0])


def test_a_calibration_that_fell_short_of_white_still_gets_real_values(image):
    with pytest.warns(UserWarning, match="1 of 4 values were clipped"):
        found = read(image, tensor((2, 2), "int8", 0.95 / 255, -128))
    assert found.ravel().tolist() == [-128, round(51 / 0.95) - 128, round(204 / 0.95) - 128, 127]


@pytest.mark.parametrize(
    ("quantized", "real"),
    [((1, -128), PIXELS), ((1 / 255, -128), PIXELS / 255), ((2 / 255, 0), PIXELS / 127.5 - 1)],
)
def test_a_float_input_takes_its_range_from_the_first_quantize(image, quantized, real):
    (run,) = run_model(passing(quantized), image, warn=str).runs
    np.testing.assert_allclose(run.real_outputs[0].ravel(), real.ravel(), atol=quantized[0] * 0.51)


def test_a_float_input_takes_its_range_from_the_metadata(image):
    editor = Editor(load_model(passing()))
    editor.metadata["TFLITE_METADATA"] = metadata(102, 51)
    model = write_model(editor.finish()[0])
    assert run_model(model, image).stacks[0].tolist() == [[-2, -1, 2, 3]]
    given = run_model(model, image, options=InputOptions(std=(1,)))
    assert given.stacks[0].tolist() == [[0, 51, 204, 255]]


@pytest.mark.parametrize(("scale", "factor"), [(1 / 255, 255), (1, 1)])
def test_floats_in_another_range_than_an_images_are_refused(tmp_path, scale, factor):
    np.save(tmp_path / "x", np.linspace(0, factor, 16).reshape(4, 4))
    with pytest.raises(InputError, match=r"from 0 to .*--values real"):
        read(tmp_path / "x.npy", tensor((4, 4), "int8", scale, -128))


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_a_flat_input_takes_a_mean_for_each_column(tmp_path, suffix):
    (tmp_path / "x.csv").write_text("aX,gX\n1.5,100\n2.5,300\n")
    np.save(tmp_path / "x", [[1.5, 100], [2.5, 300]])
    found = read(tmp_path / f"x.{suffix}", tensor((1, 4)), mean=(0.5, 100), std=(2, 100))
    assert found.ravel().tolist() == [0.5, 0, 1, 2]


@pytest.mark.parametrize("at", range(3))
def test_a_row_of_the_tables_width_is_data_whatever_it_starts_with(tmp_path, at):
    notes = ["ok"] * 3
    notes[at] = "#2 retry"
    rows = "".join(f"{note},{n},0.5\n# a remark\n" for n, note in enumerate(notes))
    (tmp_path / "x.csv").write_text(f"# logger 2\nnote,a,b\n{rows}")
    assert read(tmp_path / "x.csv", tensor((2,)))[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("cell", ["#NV", "####", "#WERT!", "#N/D"])
@pytest.mark.parametrize("form", ["{}\n1.5\n", "1.5\n{}\n", "{},2\n1.5,2\n", "a,b\n1.5,2\n{},2\n"])
def test_a_spreadsheets_error_never_vanishes(tmp_path, cell, form):
    (tmp_path / "x.csv").write_text(form.format(cell))
    with pytest.raises(InputError, match=f"is '{cell}', not a number"):
        read(tmp_path / "x.csv", tensor((1 + ("," in form),)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tb\n1,200\t3\n", "thousands"),
        ("a;b\n1,5;2,5\n1.200;3,5\n", "thousands"),
        ("a;b\n1.200;300\n", "thousands"),
        ("value\nabout 1.5\n2\n", "mistyped"),
        ('value\n1.5\n""\n', "line 3"),
        ("value\n1,5\n2,25\n", "decimal comma"),
    ],
)
def test_cells_that_may_mean_two_things_are_refused(tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.csv", tensor((2,)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_as_powershell_and_excel_save_it(tmp_path, encoding):
    texts = {
        "x.csv": "Zeit;Größe (°C)\r\nfrüh;1,5\r\nspät;-2\r\n",
        "x.c": "// Größe\nfloat x[] = {1.5f, -2};",
        "labels.txt": "Gië Rîvä\r\nÄÖÜ\r\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    for name in ("x.csv", "x.c"):
        assert read(tmp_path / name, tensor((1,))).tolist() == [[1.5], [-2]]
    assert read_labels(tmp_path / "labels.txt", 2) == ["Gië Rîvä", "ÄÖÜ"]


@pytest.mark.parametrize("command", [["run"], ["eval"], ["stream", "--sample-rate", 1]])
def test_tables_whose_columns_differ_in_order_need_the_models_order(tmp_path, command):
    b = Builder()
    b.op("SOFTMAX", [b.input((1, 2))], [b.output((1, 2))], beta=1.0)
    (tmp_path / "m.tflite").write_bytes(b.build())
    (tmp_path / "a.csv").write_text("heat,light\n1.5,2\n")
    (tmp_path / "b.csv").write_text("Light,Heat\n2,1.5\n")
    result = microtwin(*command, tmp_path / "m.tflite", tmp_path)
    assert result.status == 2 and "another order" in result.err and "--columns" in result.err
    assert (
        microtwin(*command, tmp_path / "m.tflite", tmp_path, "--columns", "heat,light").status == 0
    )


def test_an_edge_impulse_recording_is_a_table(tmp_path):
    payload = {"interval_ms": 16, "sensors": [{"name": "a"}, {"name": "b"}]}
    payload["values"] = [[0, 1], [2.5, 3]]
    (tmp_path / "x.json").write_text(json.dumps({"payload": payload}))
    assert read(tmp_path / "x.json", tensor((1, 4))).ravel().tolist() == [0, 1, 2.5, 3]
    (tmp_path / "x.json").write_text('{"payload": {"values": [[1, 2]]}}')
    with pytest.raises(InputError, match=r"payload.interval_ms"):
        read(tmp_path / "x.json", tensor((2,)))


def test_run_names_the_class_of_a_single_logit_only_with_its_threshold():
    b = Builder()
    b.op("RESHAPE", [b.input((1, 1))], [b.output((1,))])
    given = b.build(), [np.float32([[0.25]])]
    with pytest.raises(UsageError, match="--threshold 0"):
        run_model(*given, labels=["no", "yes"])
    assert run_model(*given, labels=["no", "yes"], threshold=0).runs[0].top[0]["label"] == "yes"


def test_an_output_that_is_not_in_the_range_of_pixels_is_not_saved_as_an_image(tmp_path):
    b = Builder()
    b.op("NEG", [b.input((1, 2, 2, 1))], [b.output((1, 2, 2, 1))])
    with pytest.raises(UsageError, match="from -1 to -1"):
        run_model(b.build(), [np.ones((1, 2, 2, 1), "f4")], output=tmp_path / "y.png")
    assert not list(tmp_path.iterdir())
