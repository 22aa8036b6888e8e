import gzip
import io
import pickle
import zipfile

import pytest

from microtwin.schema import Limits, ModelError, load_model
from support.cli import microtwin
from support.digits import DIGITS, INT8
from support.programs import needs_posix

DATA = INT8.read_bytes()


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return content.getvalue()


FILES = [
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"),
    ("HTML page", b"\n\n<!DOCTYPE html>\n<html lang=en><script>a[0] = {1,2,3,4,5,6,7,8}</script>"),
    ("HTML page", b"\xef\xbb\xbf<HTML><body>404</body></HTML>"),
    ("Keras model in HDF5", b"\x89HDF\r\n\x1a\n" + bytes(100)),
    ("Keras model", zipped("metadata.json", "config.json", "model.weights.h5")),
    ("ONNX model", b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:"),
    ("ONNX model", b"\x08\x0a\x3a\x85\x01\x0a\x10"),
    ("PyTorch checkpoint", zipped("model/data.pkl")),
    ("pickle", pickle.dumps({"weights": 1})),
    ("compressed archive", gzip.compress(DATA)),
    ("not an nnpackage; it holds a.tflite", zipped("a.tflite")),
    ("an image", (DIGITS / "seven.png").read_bytes()),
    ("UTF-16", "char model[] = {};".encode("utf-16")),
    ("is empty", b""),
    ("truncated", DATA[:6]),
    ("truncated", DATA[:4000]),
    ("truncated", zipped("metadata/MANIFEST")[:40]),
    ("interrupted download", bytes(10_000)),
    ("not a TFLite or Circle model", b"some other text"),
]


@pytest.mark.parametrize(("kind", "content"), FILES, ids=[kind for kind, _ in FILES])
def test_a_file_is_named_for_what_it_is(tmp_path, kind, content):
    (tmp_path / "model.tflite").write_bytes(content)
    result = microtwin("run", tmp_path / "model.tflite")
    assert result.status == 2
    assert kind in result.err.partition("model.tflite: ")[2]


def test_folders_and_missing_files(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.tflite: cannot be read"):
        load_model(tmp_path / "absent.tflite")
    with pytest.raises(ModelError, match=r"not an nnpackage; it holds digits_float\.tflite"):
        load_model(DIGITS)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ModelError, match="TensorFlow SavedModel"):
        load_model(tmp_path)


@needs_posix
def test_an_endless_file_meets_the_limit():
    with pytest.raises(ModelError, match="over the limit"):
        load_model("/dev/zero", limits=Limits(file_bytes=1000))


def test_a_plain_model_has_nothing_to_choose():
    with pytest.raises(ModelError, match="no 'other' to choose"):
        load_model(f"{INT8}:other")
