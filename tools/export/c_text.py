"""Names, strings and bytes as C. Nothing of a user's text can end a comment or a literal."""

import re
from textwrap import indent

_BYTES_PER_LINE = 16
_PLAIN = re.compile(r"[^A-Za-z0-9 _.,:;=+\-()\[\]]")
_UNFIT_FOR_COMMENT = re.compile(r"[^ -~]|[*?\\]")


def identifier(text: str) -> str:
    """Return the text as a C identifier. It always gets a suffix, so it may be a keyword."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def comment(text: str) -> str:
    return _UNFIT_FOR_COMMENT.sub("_", text)


def string(text: str) -> str:
    escaped = _PLAIN.sub(lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()), text)
    return f'"{escaped}"'


def byte_list(data: bytes) -> str:
    """Return the inside of an array's braces. C has no empty arrays, so no data gives one zero."""
    data = data or b"\0"
    rows = (data[start : start + _BYTES_PER_LINE] for start in range(0, len(data), _BYTES_PER_LINE))
    return indent("\n".join(f"0x{row.hex(' ').replace(' ', ', 0x')}," for row in rows), "    ")
