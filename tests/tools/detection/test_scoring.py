"""Detections against true boxes, in each form of label file."""

import json
import sys

import numpy as np
import pytest
from distributed import LocalCluster
from PIL import Image

from microtwin import MicrotwinError, evaluate
from microtwin.tools.inputs import InputOptions
from support.builder import Builder
from support.cli import microtwin
from support.detectors import color_fomo, yolo

# In an image of 200 x 100, the boxes are 75, 25 to 125, 75 and 0, 0 to 50, 50.
MODEL = yolo(8, [(0.5, 0.5, 0.25, 0.25, 0.9, 0), (0.125, 0.375, 0.25, 0.25, 0.1, 1)])
TRUE = {"a": [(0, 75, 25, 50, 50), (1, 0, 0, 50, 36)], "b": [(0, 0, 0, 20, 20)], "empty": []}
"""Class, left, top, width and height. Class 0 is found in one image of two, and class 1 with an IoU
of 0.72, which passes five of COCO's ten bounds. Its curve has 101 points."""
EXPECTED = {"map": (51 / 101 + 0.5) / 2, "map-50": (51 / 101 + 1) / 2}
LETTERBOX = {"decode": "yolov8", "options": InputOptions(resize="letterbox")}


@pytest.fixture
def images(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for name, boxes in TRUE.items():
        Image.new("RGB", (200, 100)).save(tmp_path / "images" / f"{name}.jpg")
        rows = [
            (c, (x + w / 2) / 200, (y + h / 2) / 100, w / 200, h / 100) for c, x, y, w, h in boxes
        ]
        text = "".join(" ".join(map(str, row)) + "\r\n" for row in rows)
        (tmp_path / "labels" / f"{name}.txt").write_text(text)
    return tmp_path / "images"


def coco(folder, categories):
    found = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 200, "height": 100} for n in TRUE],
        "annotations": [
            {"image_id": name, "category_id": list(categories)[c], "bbox": box}
            for name, boxes in TRUE.items()
            for c, *box in boxes
        ],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    (folder / "coco.json").write_text(json.dumps(found))
    return folder / "coco.json"


def edge_impulse(folder):
    keys, names = ("label", "x", "y", "width", "height"), ("cat", "dog")
    files = [
        {
            "path": f"{name}.jpg",
            "boundingBoxes": [dict(zip(keys, (names[c], *box), strict=True)) for c, *box in boxes],
        }
        for name, boxes in TRUE.items()
    ]
    (folder / "info.labels").write_text(json.dumps({"version": 1, "files": files}))


FORMS = {
    "YOLO": lambda images: {"truth": images.parent / "labels"},
    "COCO by order": lambda images: {"truth": coco(images, {3: "cat", 17: "dog"})},
    "COCO by name": lambda images: {
        "truth": coco(images, {9: "cat", 1: "dog", 0: "pets"}),
        "labels": ["cat", "dog"],
    },
    "Edge Impulse": lambda images: {"truth": edge_impulse(images), "labels": ["cat", "dog"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_mean_average_precision(images, form):
    found = evaluate(MODEL, images, **FORMS[form](images), **LETTERBOX)
    assert found.metrics == pytest.approx(EXPECTED)
    assert found.by_class["map-50"] == pytest.approx([51 / 101, 1])


def test_gates_a_second_model_and_workers(images, tmp_path):
    (tmp_path / "m.tflite").write_bytes(MODEL)
    (tmp_path / "blind.tflite").write_bytes(yolo(8, []))
    command = (
        *("eval", tmp_path / "m.tflite", images, "--truth", tmp_path / "labels"),
        *("--decode", "yolov8", "--resize", "letterbox", "--against", tmp_path / "blind.tflite"),
        *("--require", "map-50>=75%", "--require", "map:1>0.5"),
    )
    result = microtwin(*command)
    assert result.status == 1 and "PASS: map-50" in result.out and "FAIL: map:1" in result.out
    assert "map-50 of the second model: 0.00%" in result.out
    settings = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **settings) as cluster:
        ways = [], ["--workers", 2], ["--scheduler", cluster.scheduler_address]
        one, *others = (microtwin(*command, "--json", *way).json for way in ways)
    assert others == [one, one]


def test_a_missing_label_file_is_a_background_only_if_the_flag_says_so(images, tmp_path):
    (tmp_path / "labels" / "empty.txt").unlink()
    settings = {"truth": tmp_path / "labels", **LETTERBOX}
    with pytest.raises(MicrotwinError, match=r"no labels for empty.jpg.*--unlabeled background"):
        evaluate(MODEL, images, **settings)
    found = evaluate(MODEL, images, unlabeled="background", **settings)
    assert found.metrics == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    "line",
    ["0 0.5 0.5 0.1", "2 0.5 0.5 0.1 0.1", "0 100 50 20 20", "cat .5 .5 .1 .1", "0 .5 .5 nan .1"],
)
def test_a_malformed_label_file_is_named_with_its_line(images, tmp_path, line):
    (tmp_path / "labels" / "b.txt").write_text(f"0 0.5 0.5 0.1 0.1\n\n{line}\n")
    with pytest.raises(MicrotwinError, match=r"b.txt: line 3 is"):
        evaluate(MODEL, images, truth=tmp_path / "labels", **LETTERBOX)


def test_what_does_not_suit_a_detector_names_the_flag(images, tmp_path, monkeypatch):
    truth = tmp_path / "labels"
    for settings, message in (
        ({"truth": truth}, "Pass --decode yolov8"),
        (LETTERBOX, "Give --truth"),
        ({"truth": truth, "metrics": ["accuracy"], **LETTERBOX}, "Use map, map-50"),
        ({"truth": coco(tmp_path, {0: "cat", 1: "dog", 2: "fox"}), **LETTERBOX}, "--labels"),
    ):
        with pytest.raises(MicrotwinError, match=message):
            evaluate(MODEL, images, **settings)
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    with pytest.raises(MicrotwinError, match=r"microtwin\[detection\]"):
        evaluate(MODEL, images, truth=truth, **LETTERBOX)


def test_a_model_with_its_own_post_processing_needs_no_flag(images, tmp_path):
    b = Builder()
    scores, anchors = b.tensor((1, 1, 3)), b.constant([[0.5, 0.5, 0.25, 0.25]], "float32")
    b.op(
        "MEAN",
        [b.input((1, 8, 8, 3), "float32"), b.constant([1, 2], "int32")],
        [mean := b.tensor((1, 3))],
    )
    b.op("ADD", [mean, b.constant([[[0, 0.9, 0]]], "float32")], [scores])
    outputs = [b.output(shape) for shape in ((1, 1, 4), (1, 1), (1, 1), (1,))]
    settings = {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5}
    inputs = [b.constant(np.zeros((1, 1, 4)), "float32"), scores, anchors]
    b.custom(
        "TFLite_Detection_PostProcess", inputs, outputs, num_classes=2, max_detections=1, **settings
    )
    options = InputOptions(resize="letterbox", pixel_range=(0, 0.1))
    found = evaluate(b.build(), images, truth=tmp_path / "labels", options=options)
    assert found.by_class["map"] == pytest.approx([51 / 101, 0])


def test_fomos_centres_are_right_when_they_are_near_a_true_one(tmp_path):
    pixels = np.zeros((32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "empty.png")
    pixels[:8, :8, 0] = pixels[24:, 24:, 0] = pixels[24:, :8, 1] = 255
    Image.fromarray(pixels).save(tmp_path / "x.png")
    (tmp_path / "empty.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    (tmp_path / "x.txt").write_text(
        "0 0.3 0.125 0.1 0.1\n0 0.65 0.875 0.1 0.1\n1 0.1 0.9 0.1 0.1\n"
    )
    found = evaluate(color_fomo(), tmp_path, truth=tmp_path, decode="fomo")
    assert found.metrics == pytest.approx({"precision": 2 / 3, "recall": 2 / 4, "f1": 4 / 7})
    assert found.by_class["precision"].tolist() == [0.5, 1]
