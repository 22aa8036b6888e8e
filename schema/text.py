"""Decoding text files as editors, Excel and PowerShell save them."""

import codecs
import os
from pathlib import Path

from microtwin.schema.errors import NOWHERE, InputError, Location

UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def text_encoding(data: bytes, where: Location = NOWHERE) -> str:
    """Return the name of the codec that reads these bytes and drops any byte order mark."""
    from charset_normalizer import from_bytes  # Most commands read no text file.

    # The default threshold of "mess" refuses a short list of accented names.
    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    if not matches:
        raise InputError("is not text in UTF-8, UTF-16 or cp1252", where, "Save it as UTF-8")
    is_utf_8 = any("utf_8" in match.could_be_from_charset for match in matches)
    return "utf_8_sig" if is_utf_8 else matches[0].encoding


def decode_text(data: bytes, where: Location = NOWHERE) -> str:
    """Return UTF-8, UTF-16 or cp1252 bytes as text, without any byte order mark."""
    return data.decode(text_encoding(data, where))


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a small file, such as a profile."""
    where = Location(str(path))
    try:
        return decode_text(Path(path).read_bytes(), where)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", where) from None
