import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from microtwin.interpreter import Interpreter
from microtwin.schema import Limits, MicrotwinError, ModelError, load_model
from support.digits import FLOAT, INT8
from support.programs import needs_posix
from support.shared import SHARED, needs_shared


def make_folder(parent, manifest):
    folder = parent / "package"
    (folder / "metadata").mkdir(parents=True)
    (folder / "more").mkdir()
    text = manifest if isinstance(manifest, str) else json.dumps({"models": manifest})
    (folder / "metadata/MANIFEST").write_text(text)
    shutil.copy(INT8, folder / "first.tflite")
    shutil.copy(FLOAT, folder / "more/second.tflite")
    shutil.copy(INT8, parent / "outside.tflite")
    return folder


def zip_content(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def zip_folder(folder):
    return Path(shutil.make_archive(folder, "zip", folder.parent, folder.name))


@pytest.fixture(params=[Path, zip_content, zip_folder])
def package(request, tmp_path):
    return lambda manifest: request.param(make_folder(tmp_path, manifest))


def test_the_first_model_is_the_default_and_others_are_chosen(package):
    path = package(["./first.tflite", "more/second.tflite"])
    assert load_model(path).data == INT8.read_bytes()
    for choice in ("more/second.tflite", "second", "1"):
        assert load_model(f"{path}:{choice}").data == FLOAT.read_bytes()
    with pytest.raises(ModelError, match=r"only: first\.tflite, more/second\.tflite"):
        load_model(f"{path}:third")


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (["../outside.tflite"], "leaves the package"),
        (["more/../../outside.tflite"], "leaves the package"),
        (["..\\outside.tflite"], "leaves the package"),
        ([str(INT8)], "leaves the package"),
        (["C:/outside.tflite"], "leaves the package"),
        (["absent.circle"], "no file 'absent.circle'"),
        (["a\0b"], "not a file name"),
        ([3], "not a file name"),
        (["npu.tvn"], "compiled for an NPU"),
        ([], "no list"),
        ("[]", "no list"),
        ("{models", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_bad_manifests(package, manifest, message):
    with pytest.raises(ModelError, match=message):
        load_model(package(manifest))


@needs_posix
def test_a_link_out_of_the_package_is_refused(tmp_path):
    folder = make_folder(tmp_path, ["link.tflite"])
    (folder / "link.tflite").symlink_to(tmp_path / "outside.tflite")
    with pytest.raises(ModelError, match="leaves the package"):
        load_model(folder)


def test_the_limit_applies_to_the_unpacked_model(tmp_path):
    folder = make_folder(tmp_path, ["first.tflite"])
    (folder / "first.tflite").write_bytes(INT8.read_bytes() + bytes(1 << 20))
    for path in (folder, zip_content(folder)):
        with pytest.raises(ModelError, match="over the limit"):
            load_model(path, limits=Limits(file_bytes=100_000))


def test_mutated_zips_load_or_are_refused(tmp_path):
    data = zip_content(make_folder(tmp_path, ["first.tflite"])).read_bytes()
    rng, outcomes = random.Random(0), set()
    for _ in range(1000):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            mutant[rng.randrange(-400, 200)] = rng.choice([0, 1, 255, rng.randrange(256)])
        try:
            outcomes.add(load_model(mutant).format)
        except MicrotwinError:
            outcomes.add("refused")
    assert outcomes == {"tflite", "refused"}


@needs_shared
def test_a_real_package_gives_its_expected_output():
    expected = np.load(SHARED / "circle/nnpackage/cnn.npz")
    [output] = Interpreter(SHARED / "circle/nnpackage/cnn").run(expected["input_0"])
    tolerance = 1e-4 * np.abs(expected["output_0"]).max()
    np.testing.assert_allclose(output, expected["output_0"], rtol=0, atol=tolerance)
