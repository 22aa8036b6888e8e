"""What kind of input a file is: what its suffix says, or else what its first bytes say."""

import re
from typing import Literal

from microtwin.schema import InputError, Location
from microtwin.tools.inputs.sources import InputFile, open_file

Kind = Literal["npy", "npz", "raw", "table", "picture", "clip", "c"]

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
CLIPS = (".wav", ".flac")
TABLES = (".csv", ".tsv", ".txt")
RAW = (".bin", ".raw", ".dat", ".pcm")
C_SOURCES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc")
SUFFIXES = (".npy", ".npz", *RAW, *TABLES, *PICTURES, *CLIPS)
"""Those that no model has."""

# .txt and .dat say too little.
_BY_SUFFIX: dict[Kind, tuple[str, ...]] = {
    **{"npy": (".npy",), "npz": (".npz",), "raw": (".bin", ".raw", ".pcm")},
    **{"table": (".csv", ".tsv"), "picture": PICTURES, "clip": CLIPS, "c": C_SOURCES},
}
_BY_START: dict[Kind, bytes] = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04",
    "picture": rb"\x89PNG|\xff\xd8\xff[\xdb\xe0\xe1]|GIF8[79]a|II\*\0\x08|MM\0\*\0|RIFF....WEBP"
    rb"|BM..[\0-\x7f]\0\0\0\0\0|P[56]\n[#0-9]",
    "clip": rb"RIFF....WAVE|fLaC",
}
_HEAD_BYTES = 4096
_TEXT = re.compile(rb"(?=.*?[0-9])(?=.*?[,;\n])[^\0-\x08\x0e-\x1f\x7f]*+", re.DOTALL)
_C_TEXT = re.compile(rb"\A\s*+0[xX][0-9a-fA-F]++\s*+,|\]\s*+=\s*+\{")


def kind_of(file: InputFile) -> Kind:
    suffix = file.suffix.lower()
    if kind := next((kind for kind, ends in _BY_SUFFIX.items() if suffix in ends), None):
        return kind
    with open_file(file) as stream:
        head = stream.read(_HEAD_BYTES)
    if kind := next(
        (k for k, start in _BY_START.items() if re.match(start, head, re.DOTALL)), None
    ):
        return kind
    is_mostly_ascii = 2 * len(head.decode("ascii", "ignore")) > len(head)
    if suffix == ".txt" or (_TEXT.fullmatch(head) and is_mostly_ascii):
        return "c" if _C_TEXT.search(head) else "table"
    if suffix in ("", ".dat"):
        return "raw"
    fix = f"Its name must end in one of: {' '.join((*SUFFIXES, *C_SOURCES))}"
    raise InputError("is of no known kind", Location(str(file)), fix)
