"""Each maker's layout becomes detections on the original image, which can be drawn."""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from microtwin import MicrotwinError, run_model
from microtwin.tools.detection.decoders import DECODERS
from microtwin.tools.inputs import InputOptions
from support.cli import microtwin
from support.detectors import color_fomo, constant_detector, yolo
from support.inputs import read, tensor

OBJECTS = [
    (0.5, 0.5, 0.25, 0.25, 0.81, 1),
    (0.5, 0.51, 0.25, 0.25, 0.64, 1),  # The first one suppresses it,
    (0.5, 0.51, 0.25, 0.25, 0.49, 0),  # but not another class.
    (0.1, 0.4, 0.1, 0.1, 0.16, 0),
]


@pytest.fixture
def wide(tmp_path):
    Image.new("RGB", (400, 200), "navy").save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


def detections(model, image, resize="letterbox", **settings):
    return (
        run_model(model, image, options=InputOptions(resize=resize), **settings).runs[0].detections
    )


@pytest.mark.parametrize("scale", [1, 64], ids=["fractions", "pixels"])
@pytest.mark.parametrize("version", [5, 8])
def test_a_yolos_boxes_are_suppressed_within_each_class(wide, version, scale):
    given = yolo(version, OBJECTS, scale=scale), wide
    best, other = detections(*given, decode=f"yolov{version}", labels=["cat", "dog"])
    assert (best["label"], other["label"]) == ("dog", "cat")
    assert (best["score"], other["score"]) == pytest.approx((0.81, 0.49))
    assert best["box_pixels"] == pytest.approx([50, 150, 150, 250])
    assert best["box"] == pytest.approx([0.25, 0.375, 0.75, 0.625])
    assert len(detections(*given, decode=f"yolov{version}", threshold=0.1, iou=0.99)) == 4


@pytest.mark.parametrize(
    ("resize", "box"),
    [("stretch", [0, 0, 100, 100]), ("crop", [0, 100, 100, 150]), ("letterbox", [0, 0, 100, 100])],
)
def test_boxes_lie_in_the_original_image(wide, resize, box):
    (found,) = detections(
        yolo(8, [(0.125, 0.25, 0.25, 0.5, 0.9, 0)]), wide, resize, decode="yolov8"
    )
    assert found["box_pixels"] == pytest.approx(box)


@pytest.mark.parametrize(("size", "inside"), [((8, 3), np.s_[2:5]), ((2, 16), np.s_[:, 3:4])])
def test_a_letterbox_centres_the_image_on_grey(tmp_path, size, inside):
    Image.new("L", size, 255).save(tmp_path / "x.png")
    expected = np.full((8, 8), 114)
    expected[inside] = 255
    found = read(tmp_path / "x.png", tensor((8, 8), "uint8"), resize="letterbox")
    np.testing.assert_array_equal(found, [expected])


def test_a_transposed_yolov8_for_an_input_that_is_not_square():
    rows = np.zeros((42, 7))
    rows[0] = 32, 8, 16, 8, 0, 0, 0.9
    run = run_model(constant_detector(rows, (32, 64)), decode="yolov8").runs[0]
    assert [(x["class"], x["box_pixels"]) for x in run.detections] == [(2, [4, 24, 12, 40])]


def test_fomo_joins_touching_cells_into_centres(tmp_path):
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:16, :32, 0] = pixels[48:, 48:, 0] = pixels[16:32, :16, 1] = 255
    Image.fromarray(pixels).save(tmp_path / "x.png")
    labels = ["background", "red", "green"]
    found = detections(color_fomo(), tmp_path / "x.png", "stretch", decode="fomo", labels=labels)
    centres = [(x["label"], *x["center_pixels"].values()) for x in found]
    assert centres == [("red", 16, 8), ("red", 56, 56), ("green", 8, 24)]


@pytest.mark.parametrize(
    ("cells", "boxes"),
    [
        ([(0, 0), (1, 1)], [[0, 0, 2, 2]]),
        ([(0, 1), (1, 0)], [[0, 0, 2, 1]]),
        ([(0, 0), (0, 2), (1, 1)], [[0, 0, 2, 2]]),
    ],
)
def test_fomos_groups_are_those_of_edge_impulses_sdk(cells, boxes):
    grid = np.zeros((4, 4, 2))
    grid[(*zip(*cells, strict=True), 1)] = 0.5
    assert (DECODERS["fomo"].decode(grid, (32, 32), 0.5, 0)[:, :4] * 4).tolist() == boxes


@pytest.mark.parametrize(
    ("name", "model"),
    [("yolov5", yolo(5, [])), ("yolov8", yolo(8, [])), ("fomo", color_fomo())],
    ids=range(3),
)
def test_an_output_that_looks_like_a_detectors_names_its_decoder(wide, tmp_path, name, model):
    other = "yolov8" if name == "yolov5" else "yolov5"
    for settings in ({"labels": "ab"}, {"draw": "d"}, {"output": "b.png"}, {"decode": other}):
        with pytest.raises(MicrotwinError, match=f"Pass --decode {name}"):
            run_model(model, **settings)
    notes = []
    assert run_model(model, random=1, note=notes.append).runs[0].detections is None
    assert f"--decode {name}" in notes[0]
    assert detections(model, wide, decode=name) == []
    with pytest.raises(MicrotwinError, match="pass --draw"):
        detections(model, wide, decode=name, output=tmp_path / "boxes.png")


def exported(model, **metadata):
    with zipfile.ZipFile(file := io.BytesIO(model), "a") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
    return file.getvalue()


def test_ultralytics_own_names_are_the_default(wide):
    model = exported(yolo(8, OBJECTS), task="detect", names={"0": "cat", "1": "dog"})
    assert detections(model, wide, decode="yolov8")[0]["label"] == "dog"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (exported(yolo(8, []), task="pose"), "not the output of a yolov8"),
        (constant_detector(np.zeros((300, 6))), "not the output of a yolov8"),
        (yolo(8, [(0.5, 0.5, 0.1, 0.1, 81, 0)]), "scores run from 0 to 81"),
    ],
    ids=range(3),
)
def test_other_layouts_are_refused(wide, model, message):
    with pytest.raises(MicrotwinError, match=message):
        detections(model, wide, decode="yolov8")


def test_a_folder_is_drawn_into_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set" / "b").mkdir(parents=True)
    for name in ("set/x.png", "set/b/x.png"):
        Image.new("RGB", (400, 200), "navy").save(name)
    (tmp_path / "m.tflite").write_bytes(yolo(8, OBJECTS[:1]))
    command = "run", "m.tflite", "set", "--decode", "yolov8", "--resize", "letterbox", "--draw"
    for out in ("set", "set/drawn", "one.png"):
        assert microtwin(*command, out).status == 2
    result = microtwin(*command, "drawn")
    assert "run 1: set/x.png" in result.out and "0.8100 50 150 150 250" in " ".join(
        result.out.split()
    )
    for name in ("drawn/x.png", "drawn/b/x.png"):
        is_drawn = (np.asarray(Image.open(name)) != (0, 0, 128)).any(axis=2)
        assert is_drawn.shape == (200, 400) and is_drawn[40, 150:200].all()  # The label.
        assert np.flatnonzero(is_drawn[100]).tolist() == [150, 151, 249, 250]
        assert np.flatnonzero(is_drawn[:, 245])[-4:].tolist() == [50, 51, 149, 150]
