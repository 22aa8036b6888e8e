"""Reading JSON of a known form."""

from typing import TypeVar

from microtwin.tools.io.sources import InputFile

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
        return parse_record("".join(file.lines()), form)
    except ValueError as error:
        raise file.error(f"is not {what} ({error})") from None
