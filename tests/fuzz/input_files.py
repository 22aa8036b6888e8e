"""Sound files of each kind of input, and the readers that they go through."""

import atexit
import io
import warnings
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from PIL import Image

from fuzz.mutations import damaged_bytes, pick
from microtwin.schema import MicrotwinError
from microtwin.tools.evaluation.datasets import open_dataset
from microtwin.tools.evaluation.task import Task
from microtwin.tools.evaluation.truth import TruthSpec
from microtwin.tools.inputs import InputOptions, read_inputs, read_labels
from microtwin.tools.inputs.labels import Classes
from support.inputs import tensor

INT8 = tensor((1, 2, 3), "int8", 0.1, 3)
NAMES = ("cat", "dog", "1")
TASKS = (
    Task("classes", 0, tensor((3,)), (), 3),
    Task("values", 0, tensor((1,)), (1,)),
    Task("masks", 0, tensor((2, 3)), (2, 3), 2),
)
CELLS = [*b',;\t|" \n#-.e', *(b"nan", b"1e999", b"label", b"id", b"time", b"y", b"0,1,2", b"\xff")]


@cache
def folder():
    made = TemporaryDirectory()
    atexit.register(made.cleanup)
    return made


def saved(data, name):
    (path := Path(folder().name, name)).parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def written(write, *arguments, **keywords):
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def any_of(*attempts):
    """All are tried. The data count as accepted if one takes them."""
    failures = []
    for attempt in attempts:
        try:
            attempt()
        except MicrotwinError as error:
            failures.append(error)
    if len(failures) == len(attempts):
        raise failures[0]


def as_input(path, wanted, **options):
    return lambda: read_inputs([path], [wanted], InputOptions(**options), warn=str)


def as_dataset(data, task, truth=None):
    spec = TruthSpec(task, Classes(task.classes, NAMES[: task.classes]), InputOptions(), truth)
    return lambda: list(open_dataset(data, [INT8], spec, None).shards)


def damaged_text(rng, data):
    text = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, piece = rng.integers(len(text) + 1), pick(rng, CELLS)
        text[at : at + rng.integers(4)] = bytes([piece]) if isinstance(piece, int) else piece
    return bytes(text) if rng.random() < 0.8 else damaged_bytes(rng, data)


def table_seeds():
    return [
        b"1.5,2,3,4,5,6\n-1,0,2e0,4,5,6\n",
        b'Title\n\nTime (s);x;y;z;label\ns;g;g;g;\n0;1,5;2;3;"cat"\n1;4;5;6;cat\n',
        b"# a b c d e f g\n0.5 2 3 4 5 6.5 1\n0.5 2 3 4 5 6.5 2\n",
        b",0,1,2\n0,1.0,2.0,3.0\n1,4.0,5.0,6.0\n",
    ]


def read_table(data):
    path = saved(data, "x.csv")
    any_of(
        as_input(path, INT8),
        as_input(path, tensor((6,), "int32"), header=True, columns=("1:-1",)),
        *(as_dataset(path, task) for task in TASKS),
    )


def truth_seeds():
    return [
        b"cat\ndog\n1\n",
        b"id,label\n2,cat\n0,dog\n1,cat\n",
        b"# a b c\n1 0 0\n0 1 0\n0 0 1\n",
        b"My set\nfile;class\nb.bin;2\na;0\nset/c.bin;2\n",
        b'{"0": "cat", "1": "dog", "2": "cow"}',
        b"0 cat\n1 dog\n2 cow\n",
    ]


@cache
def sample_folder():
    for name in "abc":
        path = saved(bytes(6), f"set/{name}.bin")
    return path.parent


def read_truth(data):
    path, samples = saved(data, "y.txt"), (np.zeros((3, 6)), sample_folder())
    datasets = (as_dataset(x, task, path) for x in samples for task in TASKS[:2])
    any_of(lambda: read_labels(path, 3), *datasets)


def array_seeds():
    x = np.arange(18).reshape(3, 2, 3)
    arrays = (x / 9, np.asfortranarray(x, ">f4"), x % 2, np.array(NAMES), np.eye(3, dtype=bool))
    archives = (
        written(save, x_val=x / 9, y_val=[0, 2, 2]) for save in (np.savez, np.savez_compressed)
    )
    return [*(written(np.save, array) for array in arrays), *archives]


def damaged_array(rng, data):
    """Also inside an archive, past its checksums."""
    if not data.startswith(b"PK") or rng.random() < 0.5:
        return damaged_bytes(rng, data)
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        victim = pick(rng, old.namelist())
        for name in old.namelist():
            new.writestr(
                name, damaged_bytes(rng, old.read(name)) if name == victim else old.read(name)
            )
    return file.getvalue()


def read_array(data):
    path = saved(data, "x.npz" if data.startswith(b"PK") else "x.npy")
    any_of(
        as_input(path, INT8),
        as_input(path, tensor((6,)), values="pixels", std=(2,)),
        as_dataset(path, TASKS[0]),
        *(as_dataset(np.zeros((3, 6)), task, path) for task in TASKS),
    )


def picture_seeds():
    shades = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    grey, deep = Image.fromarray(shades), Image.fromarray(shades * np.uint16(257))
    forms = [(grey, kind) for kind in ("PNG", "BMP", "GIF", "PPM", "JPEG", "TIFF")]
    forms += [(deep, "TIFF"), (deep, "PNG"), (grey.convert("RGBA"), "WEBP")]
    return [written(picture.save, kind) for picture, kind in forms]


def read_picture(data):
    """Pillow warns of damage that it gets past, and is slow on the sizes that it allows."""
    warnings.filterwarnings("ignore", module="PIL")
    Image.MAX_IMAGE_PIXELS = 1 << 20
    path = saved(data, "x.png")
    any_of(
        as_input(
            path,
            tensor((4, 4, 3), "int8", 1),
            resize="crop",
            std=(1,),
            filter="bilinear",
            background="red",
        ),
        as_input(path, tensor((6, 8)), std=(255,)),
    )


def clip_seeds():
    forms = ("WAV", "PCM_16"), ("WAV", "FLOAT"), ("WAV", "PCM_24"), ("FLAC", "PCM_16")
    sound = np.sin(np.arange(64)).reshape(32, 2) / 2
    return [written(soundfile.write, sound, 16_000, depth, format=kind) for kind, depth in forms]


def read_clip(data):
    path = saved(data, "x.wav")
    any_of(
        as_input(path, tensor((32, 2), "int16")),
        as_input(path, tensor((20,)), resize="crop", sample_rate=8000),
    )
