"""Decoding text files as editors, Excel and PowerShell save them."""

import codecs

from microtwin.schema.errors import NOWHERE, InputError, Location

UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode_text(data: bytes, where: Location = NOWHERE) -> str:
    """Return UTF-8, UTF-16 or cp1252 bytes as text, without any byte order mark."""
    from charset_normalizer import from_bytes  # Most commands read no text file.

    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise InputError("is not text in UTF-8, UTF-16 or cp1252", where, "Save it as UTF-8")
    return str(match)
