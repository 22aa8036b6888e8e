"""Each form in which people save an input gives the clean file's tensor, or says why not."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from microtwin.schema import InputError
from microtwin.tools.inputs import read_labels
from support.inputs import read, tensor

ROWS = np.float32([[1.5, -2, 3.25], [4, 0.5, -6]])
TABLES = {
    "clean": "1.5,-2,3.25\n4,0.5,-6\n",
    "header": "ax,ay,az\n1.5,-2,3.25\n4,0.5,-6",
    "title and header": "Run 7, exported 2026\n\nax,ay,az\n1.5,-2,3.25\n4,0.5,-6\n",
    "decimal commas": "\ufeffax;ay;az\r\n1,5;-2;3,25\r\n4;0,5;-6\r\n",
    "blank lines and trailing separators": "\n1.5, -2, 3.25,\n\n,,,\n4, 0.5, -6,\n\n",
    "quotes": '"1,5","-2","3,25"\n"4","0,5","-6"\n',
    "tabs": "1.5\t-2\t3.25\n4\t0.5\t-6\n",
    "np.savetxt": "# ax ay az\n1.5e+00 -2.0e+00 3.25e+00\n4.0e+00 5.0e-01 -6.0e+00\n",
    "pandas": ",0,1,2\n0,1.5,-2.0,3.25\n1,4.0,0.5,-6.0\n",
    "remarks": "ax,ay,az,note\n1.5,-2,3.25,good\n4,0.5,-6,shaky\n",
    "one column": "1.5\n-2\n3.25\n4\n0.5\n-6\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_tables(tmp_path, form):
    (tmp_path / "x.csv").write_bytes(TABLES[form].encode())
    np.testing.assert_array_equal(read(tmp_path / "x.csv", tensor((1, 3)))[:, 0], ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5\n", "line 2 has 2 values"),
        ("1,2,3\n4,oops,6\n", "line 2, column 2 is 'oops'"),
        ("1,2,3\n#DIV/0!,5,6\n", "line 2, column 1 is '#DIV/0!'"),
        ("1,,3\n4,5,6\n", "line 1, column 2"),
        ("1,5,2,5,3,5,4\n", "Decimal commas need semicolons"),
        ("1.000,5;2.5;3,5\n", "line 1"),
        ("", "is empty"),
    ],
)
def test_faulty_tables(tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.csv", tensor((1, 3)))


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog\nsea lion\n",
        "\ufeffcat\r\n\r\ndog\r\nsea lion",
        "label\ncat,\ndog,\nsea lion,\n",
        "Animals\nid;name\n2;sea lion\n0;cat\n1;dog\n",
        "0 cat\n1 dog\n2 sea lion\n",
        'cat,dog,"sea lion"\n',
    ],
)
def test_label_files(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt", 3) == ["cat", "dog", "sea lion"]
    with pytest.raises(InputError, match="but the model has 7"):
        read_labels(tmp_path / "labels.txt", 7)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: np.asfortranarray(x[0].astype(">f8")),
        np.ravel,
    ],
)
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_arrays(tmp_path, form, suffix):
    (np.save if suffix == "npy" else np.savez)(tmp_path / "x", form(ROWS[None]))
    found = read(tmp_path / f"x.{suffix}", tensor((1, 2, 3), "int8", 0.25, 3))
    np.testing.assert_array_equal(found[0, 0], ROWS * 4 + 3)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (ROWS.T, r"float32\[3, 2\], but the input 'x' takes int8\[1, 2, 3\]"),
        (np.full((2, 3), 200), "holds whole numbers.*--values"),
        (np.full((2, 3), 200, np.uint8), "holds uint8.*--values real"),
        (np.full((2, 3), np.nan), "holds the value nan"),
        (np.full((2, 3), None), "Python objects"),
    ],
)
def test_faulty_arrays(tmp_path, array, message):
    np.save(tmp_path / "x", array)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.npy", tensor((1, 2, 3), "int8", 0.25, 3))


def test_whole_numbers_need_the_flag_that_says_what_they_are(tmp_path):
    (tmp_path / "x.csv").write_text("1,2,3\n")
    np.save(tmp_path / "whole", np.int64([1, 2, 3]))
    np.save(tmp_path / "x", np.float32([1, 2, 3]))
    wanted = tensor((3,), "int8", 0.5)
    for path in (tmp_path / "x.csv", tmp_path / "whole.npy"):
        with pytest.raises(InputError, match=r"--values real.*--values quantized"):
            read(path, wanted)
        assert read(path, wanted, values="quantized").tolist() == [[1, 2, 3]]
        assert read(path, wanted, values="real").tolist() == [[2, 4, 6]]
        assert read(path, tensor((3,), "int8", 1)).tolist() == [[1, 2, 3]]
    assert read(tmp_path / "x.npy", wanted).tolist() == [[2, 4, 6]]
    assert read(tmp_path / "x.npy", wanted, values="quantized").tolist() == [[1, 2, 3]]


def test_clipping_is_reported(tmp_path):
    np.save(tmp_path / "x", np.float32([-100, 1, 100]))
    with pytest.warns(UserWarning, match="2 of 3 values were clipped.*-64 to 63.5"):
        assert read(tmp_path / "x.npy", tensor((3,), "int8", 0.5)).tolist() == [[-128, 2, 127]]


def test_raw_bytes(tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes([1, 255, 3] * 2))
    assert read(tmp_path / "x.bin", tensor((3,), "int8", 0.5)).tolist() == [[1, -1, 3]] * 2
    with pytest.raises(InputError, match="has 6 bytes"):
        read(tmp_path / "x.bin", tensor((4,), "int8", 0.5))


GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


PICTURES = {
    **{
        mode: lambda path, mode=mode: Image.fromarray(GREY).convert(mode).save(path)
        for mode in ("L", "LA", "P", "RGB", "RGBA")
    },
    "16 bits": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "EXIF": rotated,
}


@pytest.mark.parametrize("form", PICTURES)
@pytest.mark.parametrize("shape", [(1, 3, 4, 1), (1, 3, 4, 3)])
def test_pictures(tmp_path, form, shape):
    PICTURES[form](tmp_path / "x.png")
    found = read(tmp_path / "x.png", tensor(shape, "uint8", 1.0))[0]
    np.testing.assert_array_equal(found, np.broadcast_to(GREY[..., None], shape))


def test_picture_options(tmp_path):
    path, wanted = tmp_path / "x.png", tensor((1, 2, 2, 3))
    Image.new("RGBA", (6, 5), (0, 0, 0, 0)).save(path)
    with pytest.raises(InputError, match="--background"):
        read(path, wanted, resize="crop")
    with pytest.raises(InputError, match=r"6 x 5 pixels.*--resize"):
        read(path, wanted, background="red")
    options = {
        "background": "red",
        "resize": "crop",
        "color": "bgr",
        "mean": (127.5,),
        "std": (127.5,),
    }
    assert read(path, wanted, **options).reshape(-1, 3).tolist() == [[-1, -1, 1]] * 4


def tone(rate):
    """It fades in and out, since a resampler takes silence to lie around a clip."""
    seconds = np.arange(rate // 100) / rate
    return 0.5 * np.sin(2 * np.pi * 400 * seconds) * np.sin(np.pi * 100 * seconds) ** 2


@pytest.mark.parametrize(
    ("subtype", "rate", "channels", "steps"),
    [
        ("PCM_16", 16_000, 2, 1),
        ("PCM_24", 16_000, 1, 1),
        ("FLOAT", 16_000, 1, 1),
        ("PCM_U8", 16_000, 1, 256),
        ("PCM_16", 44_100, 2, 2),
    ],
)
def test_clips(tmp_path, subtype, rate, channels, steps):
    """`steps` is the precision of the file itself."""
    soundfile.write(tmp_path / "x.wav", np.tile(tone(rate), (channels, 1)).T, rate, subtype)
    found = read(tmp_path / "x.wav", tensor((1, 160), "int16"), sample_rate=16_000)
    np.testing.assert_allclose(found.ravel(), tone(16_000) * 32768, atol=steps)


def test_a_clip_at_another_rate_or_length_needs_a_decision(tmp_path):
    soundfile.write(tmp_path / "x.wav", tone(8000), 8000)
    with pytest.raises(InputError, match="--sample-rate"):
        read(tmp_path / "x.wav", tensor((1, 80), "int16"))
    with pytest.raises(InputError, match="--resize crop"):
        read(tmp_path / "x.wav", tensor((1, 100), "int16"), sample_rate=8000)
