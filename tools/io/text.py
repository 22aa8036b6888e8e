"""Keeping users' text, such as tensor names and paths, as text wherever it is shown."""

import re

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STARTS_A_FORMULA = ("=", "+", "-", "@")


def plain(text: object) -> str:
    """Return the text with its control characters, other than line feeds, written as escapes."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Return the text for a table's cell, with line feeds written as escapes too."""
    return plain(text).replace("\n", "\\n")


def spreadsheet_text(text: str) -> str:
    """Return the text for a CSV cell, so that a spreadsheet does not run it as a formula."""
    return "'" * text.startswith(_STARTS_A_FORMULA) + one_line(text)
