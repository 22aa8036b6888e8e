"""Reading a JSON file of a known form."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from microtwin.schema import InputError, Location
from microtwin.tools.io.sources import InputFile, text_lines

Record = TypeVar("Record", bound=BaseModel)


def read_record(file: InputFile, form: type[Record], what: str) -> Record:
    """Return the file's content as `form`, or say where it is not `what`."""
    try:
        return form.model_validate_json("".join(text_lines(file)))
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"is not {what} ({cause})", Location(str(file))) from None
