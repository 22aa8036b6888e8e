"""Reading JSON of a known form."""

from typing import TypeVar

from microtwin.schema import InputError, Location
from microtwin.tools.io.sources import InputFile, text_lines

Record = TypeVar("Record")


def parse_record(text: str | bytes, form: type[Record]) -> Record:
    """Return JSON as `form`, or raise a ValueError that names the first wrong key."""
    from pydantic import TypeAdapter, ValidationError  # Few commands need it.

    try:
        return TypeAdapter(form).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise ValueError(f"{key}: {first['msg']}".removeprefix(": ")) from None


def read_record(file: InputFile, form: type[Record], what: str) -> Record:
    """Return the file's content as `form`, or say where it is not `what`."""
    try:
        return parse_record("".join(text_lines(file)), form)
    except ValueError as error:
        raise InputError(f"is not {what} ({error})", Location(str(file))) from None
