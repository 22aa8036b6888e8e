"""Where a file could mean two things, a stated rule decides or an error names the flag."""

import io
import json
import os
import threading

import numpy as np
import pytest
import soundfile
from PIL import Image

from microtwin.schema import InputError
from microtwin.tools.inputs import read_labels
from support.builder import Builder
from support.c_source import elements, xxd
from support.cli import microtwin
from support.inputs import read, tensor
from support.peers import run_litert
from support.programs import needs_posix
from support.shared import SHARED, needs_shared


@pytest.fixture
def saved(tmp_path):
    def save(content, name="x.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("text", "shape", "options"),
    [
        ("0,1,2\n1.0,2.0,3.0\n4.0,5.0,6.0\n", (3,), {}),
        ("0,1,2\n1,2,3\n4,5,6\n", (3,), {"header": True}),
        ("0,1,2,label\n1,2,3,0\n4,5,6,1\n", (3,), {}),
        ("400,410,420,label\n1,2,3,a\n4,5,6,b\n", (3,), {}),
        ("time,a,b,c,label\ns,g,g,g,-\n0,1,2,3,7\n1,4,5,6,7\n", (3,), {}),
        ("time,a,b,c,label\ns,g,g,g,\n0,1,2,3,7\n1,4,5,6,7\n", (3,), {}),
        ("Time (s);a;b;c\n0,5;1;2;3\n1,5;4;5;6\n", (3,), {}),
        ("a,b,c,Timestamp_ms\n1,2,3,9\n4,5,6,10\n", (1, 2, 3), {}),
        ("timestamp,x,y,z\n0,1,2,3\n10,4,5,6\n", (1, 6), {}),
        ("t,x,y,z,activity\n12:00:01,1,2,3,walk\n12:00:02,4,5,6,walk\n", (6,), {}),
        ("# logger 2\n# id a b c\n7 1 2 3\n8  4\t5 6\n", (3,), {}),
        ('a,b,c,note\n1,2,3,\n4,5,6,"two\nlines"\n', (3,), {}),
        ("one.wav,cat,1\ntwo.wav,dog,2\n" + "".join(f"a,b,{n}\n" for n in range(3, 7)), (1,), {}),
        ("1,2,3\n4,5,6\n", (1, 6), {}),
        ("time (s)  a  b  c\n0 1 2 3\n1 4 5 6\n", (3,), {}),
        ("x,y\n1,2\n3,4\n5,6\n", (2,), {}),
        ("a,b,y\n1,2,0\n3,4,0\n5,6,1\n", (2,), {}),
        ("time,b,label\n1,2,3\n4,5,6\n", (3,), {"columns": ("time:label",)}),
        ("z,y,x,w\n3,2,1,0\n6,5,4,0\n", (3,), {"columns": ("X", 1, -4)}),
    ],
)
def test_tables_that_hold_one_to_six(saved, text, shape, options):
    assert read(saved(text), tensor(shape), **options).ravel().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ("0,1,2\n1,2,3\n", (3,), "--header or --no-header"),
        (
            "timestamp,a,b\n1,2,3\n4,5,6\n7,8,9\n",
            (3,),
            "without the columns 'timestamp'.*--columns",
        ),
        ("a,label\n1,2\n3,4\n", (2,), "without the columns 'label'"),
        ("time,x,y,z\n" + "1,2,3,4\n" * 8, (1, 2, 4), "--columns"),
        ("0,1,2\n0.5,1,2\n", (3,), "--header or --no-header"),
        ("timestamp,a,b,note\n1,2,3\n", (3,), "without the columns 'timestamp'"),
        ("1,2\n" * 6, (1, 6), "--columns"),
        ("p0,p1,p10,p2\n1,2,3,4\n", (4,), "'p10', 'p2' in that order"),
        ("az,ay,ax\n1,2,3\n", (3,), "--columns in the model's order"),
        ("time,a,b\n0,1,(2)\n1,3,(4)\n", (1, 4), r"'\(2\)', not a number"),
        ('a,b,note\n1,2,"open\n3,4,x\n', (2,), "line 2.*never closes"),
        ("1,oops,3,4\n5,6,7,8\n", (3,), "rows of 4 values"),
    ],
)
def test_tables_that_need_a_decision(saved, text, shape, message):
    with pytest.raises(InputError, match=message):
        read(saved(text), tensor(shape))


def test_rows_of_axes_fill_a_flat_input(saved):
    found = read(saved("aX,aY,aZ\n" + "1,2,3\n4,5,6\n" * 2), tensor((6,)))
    assert found.tolist() == [[1, 2, 3, 4, 5, 6]] * 2


def test_a_first_row_that_counts_may_be_a_sample(saved):
    found = read(saved("0,1,2\n1,2,3\n"), tensor((3,)), header=False)
    assert found.tolist() == [[0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("values", "form", "scale", "stored"),
    [
        ([0, 1], "%.18e", 1 / 255, [-128, 127]),
        ([-128, 50], "%.18e", 1 / 255, None),
        ([0, 255], "%.1f", 1, [-128, 127]),
        ([0, 1], "%d", 1 / 255, None),
        ([3, 90], "%.18e", 1, None),
    ],
)
def test_whole_numbers(tmp_path, values, form, scale, stored):
    np.savetxt(path := tmp_path / "x.txt", [values], form)
    wanted = tensor((2,), "int8", scale, -128)
    if stored:
        assert read(path, wanted).tolist() == [stored]
        return
    with pytest.raises(InputError, match="--values real"):
        read(path, wanted)
    assert read(path, wanted, values="quantized").tolist() == [values]


def test_an_array_of_flags_is_not_taken_for_stored_integers(tmp_path):
    np.save(tmp_path / "x", np.eye(2, dtype=np.int64))
    with pytest.raises(InputError, match="--values real"):
        read(tmp_path / "x.npy", tensor((2,), "int8", 1 / 255, -128))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 euro\n2 euro\n", ["1 euro", "2 euro"]),
        ("1 star\n2 stars\n3 stars\n", ["1 star", "2 stars", "3 stars"]),
        ("1 cat\n2 dog\n", ["cat", "dog"]),
        ('["cat, tabby", "dog"]', ["cat, tabby", "dog"]),
        (json.dumps(["é", "b"], indent=2), ["é", "b"]),
        ("['cat', 'dog']\n", ["cat", "dog"]),
        ('{"1": "dog", "0": "cat"}', ["cat", "dog"]),
        ('{"dog": 1, "cat": 0}', ["cat", "dog"]),
        ('index,mid,display_name\n1,/m/b,dog\n0,/m/a,"cat, tabby"\n', ["cat, tabby", "dog"]),
        ('```json\n["e\u0301", "b"]\n```\n', ["é", "b"]),
        ("[unknown]\ncat\n", ["[unknown]", "cat"]),
    ],
)
def test_labels(saved, text, names):
    assert read_labels(saved(text), len(names)) == names


def test_json_that_is_no_list_of_names(saved):
    with pytest.raises(InputError, match="not a valid JSON"):
        read_labels(saved('{"model": "a", "labels": ["b"]}'), 2)


def encoded(save):
    save(content := io.BytesIO())
    return content.getvalue()


SHADES = np.uint8([[0, 50, 100], [150, 200, 250]])
STORED = (SHADES ^ 0x80).view(np.int8)
SIGNED = ", ".join(map(str, STORED.flat))
FORMS = {
    "signed.cc": f"const int n[] = {{2, 3}};\nconst signed char x[6] = {{{SIGNED}, }};",
    "bytes.h": xxd(STORED.tobytes()),
    "list.txt": elements(STORED.tobytes()),
    "rows.c": "float x[2][3] = { {-64.f, -39, -1.4e1}, /* , */ {11.0F, 36, 61,}, };",
    "raw": STORED.tobytes(),
    "text": SIGNED,
    "table.dat": SIGNED.replace(",", "") + "\n",
    "array": encoded(lambda file: np.save(file, STORED)),
    "picture": encoded(lambda file: Image.fromarray(SHADES).save(file, "PNG")),
    "bitmap.img": encoded(lambda file: Image.fromarray(SHADES).save(file, "BMP")),
}


@pytest.mark.parametrize("name", FORMS)
def test_c_arrays_and_files_with_no_telling_suffix(saved, name):
    scale = 1 if name in ("picture", "bitmap.img") else 0.5
    values = "quantized" if name in ("text", "table.dat") else "auto"
    found = read(saved(FORMS[name], name), tensor((2, 3), "int8", scale), values=values)
    np.testing.assert_array_equal(found, [STORED])


def test_several_c_arrays_need_a_choice(saved):
    path = saved("short yes[] = {1, 2}; short no[] = {3, -4}; char bad[] = {1, 300};", "x.c")
    with pytest.raises(InputError, match=r"\['yes', 'no', 'bad'\].*x.c:NAME"):
        read(path, tensor((2,), "int16"))
    assert read(f"{path}:no", tensor((2,), "int16")).tolist() == [[3, -4]]
    with pytest.raises(InputError, match="element 1 is '300'"):
        read(f"{path}:bad", tensor((2,), "int8"))


@needs_posix
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["1.5,2\n"]).start()
    assert read(pipe, tensor((2,))).tolist() == [[1.5, 2]]


def test_a_cameras_bytes_give_the_pictures_values(saved):
    wanted = tensor((2, 3), "int8", 1 / 255, -128)
    raw, picture = saved(SHADES.tobytes(), "x.raw"), saved(FORMS["picture"], "x.png")
    np.testing.assert_array_equal(read(raw, wanted, values="pixels"), read(picture, wanted))


def test_raw_bytes_for_an_int8_image_need_the_flag(saved):
    raw, wanted = saved(STORED.tobytes(), "x.bin"), tensor((2, 3), "int8", 1 / 255, -128)
    with pytest.raises(InputError, match="--values quantized or --values pixels"):
        read(raw, wanted)
    np.testing.assert_array_equal(read(raw, wanted, values="quantized"), [STORED])


@pytest.mark.parametrize(
    ("scale", "flags", "warning"),
    [
        (1, [], None),
        (1, ["--std", "255"], "at most 3 levels"),
        (1, ["--values", "real"], None),
        (1 / 255, [], None),
        (1 / 255, ["--values", "real"], "63 of 64 values were clipped"),
    ],
)
def test_pixels_in_another_range_than_the_first_quantize_has(saved, scale, flags, warning):
    b = Builder()
    b.op("QUANTIZE", [b.input((1, 8, 8))], [b.output((1, 8, 8), "int8", scale, -128)])
    picture = Image.fromarray(np.arange(0, 256, 4, np.uint8).reshape(8, 8))
    files = saved(b.build(), "m"), saved(encoded(lambda f: picture.save(f, "PNG")), "x.png")
    result = microtwin("run", *files, *flags)
    assert result.status == 0 and (
        warning in result.err if warning else "warning" not in result.err
    )


PHOTO = np.add.outer(np.arange(64), np.arange(64) * 3).astype(np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_an_int8_frame_only_if_the_flag_says_so(tmp_path, channels):
    wanted = tensor((32, 32, channels), "int8", 1)
    for name, shades in (
        ("photo.bmp", PHOTO),
        ("frame.bmp", PHOTO ^ 128),
        ("frame.png", PHOTO ^ 128),
    ):
        Image.fromarray(shades).save(tmp_path / name)

    def taken(name, values="auto"):
        return read(tmp_path / name, wanted, resize="stretch", values=values).tolist()

    assert taken("frame.bmp", "quantized") == taken("frame.png", "quantized") == taken("photo.bmp")
    assert taken("frame.bmp") == taken("frame.png") != taken("photo.bmp")


@pytest.mark.parametrize("size", [(5, 7), (40, 31)])
def test_the_bilinear_filter_is_tensorflows(tmp_path, size):
    """Its operator differs from ours in the order of a few float32 sums."""
    pixels = np.random.default_rng(0).integers(0, 256, (1, 23, 19, 3), np.uint8)
    Image.fromarray(pixels[0]).save(tmp_path / "x.png")
    b = Builder()
    operands = [b.input(pixels.shape), b.constant(size, "int32")]
    b.op("RESIZE_BILINEAR", operands, [b.output((1, *size, 3))], half_pixel_centers=True)
    expected = run_litert(b.build(), [[pixels.astype(np.float32)]]).outputs[0][0]
    options = {"resize": "stretch", "filter": "bilinear", "values": "real"}
    np.testing.assert_allclose(
        read(tmp_path / "x.png", tensor((*size, 3)), **options), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("shades", "message"),
    [(SHADES.astype(np.int32), "no fixed black"), (SHADES.astype(np.uint16) * 16, "may use fewer")],
)
def test_deep_pictures_that_would_be_black(tmp_path, shades, message):
    Image.fromarray(shades).save(tmp_path / "x.tif")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.tif", tensor((2, 3)))


@needs_shared
def test_a_tiff_of_12_bits():
    path = SHARED / "faults" / "12_bit.tif"
    expected = np.rint(np.asarray(Image.open(path)) / 4095 * 255)
    np.testing.assert_array_equal(read(path, tensor((8, 8), "uint8"))[0], expected)


def test_a_flac_of_unknown_length(saved):
    flac = bytearray(
        encoded(lambda file: soundfile.write(file, np.zeros(160), 16_000, format="FLAC"))
    )
    flac[22:26] = bytes(4)
    with pytest.raises(InputError, match="does not state its length"):
        read(saved(flac, "x.flac"), tensor((160,)))
