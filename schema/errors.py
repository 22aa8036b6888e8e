"""The errors that a user can cause, and where in a model they point."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """The part of a model that a message is about. Fields that do not apply are None."""

    file: str | None = None
    subgraph: int | None = None
    operator: int | None = None
    opcode: str | None = None
    tensor: int | None = None
    tensor_name: str | None = None

    def __str__(self) -> str:
        parts = []
        if self.subgraph is not None:
            parts.append(f"subgraph {self.subgraph}")
        if self.operator is not None:
            parts.append(f"operator {self.operator}" + (f" ({self.opcode})" if self.opcode else ""))
        if self.tensor is not None:
            name = f" ({self.tensor_name!r})" if self.tensor_name else ""
            parts.append(f"tensor {self.tensor}{name}")
        return ": ".join(part for part in (self.file, ", ".join(parts)) if part)


NOWHERE = Location()


def sentence(message: str, location: Location = NOWHERE, fix: str | None = None) -> str:
    """Return one line that says where the problem is, what it is and how to fix it."""
    where = str(location)
    return (f"{where}: " if where else "") + message + (f". {fix}" if fix else "")


class MicrotwinError(Exception):
    """Base of every error that a model, an input or an argument can cause."""

    def __init__(self, message: str, location: Location = NOWHERE, fix: str | None = None) -> None:
        super().__init__(message, location, fix)
        self.message = message
        self.location = location
        self.fix = fix

    def __str__(self) -> str:
        return sentence(self.message, self.location, self.fix)


class ModelError(MicrotwinError):
    """The model is unreadable, damaged, over a limit or has parts that cannot be run."""


class InputError(MicrotwinError):
    """Input data, or a file other than the model, is unusable."""


class UsageError(MicrotwinError):
    """An argument is wrong, or a call came out of order."""


class ExecutionError(MicrotwinError):
    """An operator failed on the data that it was given."""
