"""Ceilings that keep a damaged model from exhausting time or memory."""

from dataclasses import dataclass

from microtwin.schema.errors import NOWHERE, Location, ModelError


@dataclass(frozen=True, slots=True)
class Limits:
    """Each default is far above what a microcontroller's model needs."""

    file_bytes: int = 512 << 20
    arena_bytes: int = 256 << 20
    elements: int = 1 << 24
    """The most elements of one computed tensor. Kernels hold several 64-bit copies of it."""
    multiply_adds: int = 10_000_000_000
    """The most multiply-adds of all operators, each counted once."""
    tensors: int = 200_000
    operators: int = 200_000
    """The most operators, counted with every subgraph call inlined."""
    nesting: int = 16
    iterations: int = 20_000
    """The most iterations of all WHILE loops in one run."""

    def enforce(self, limit: str, found: int, what: str, location: Location = NOWHERE) -> None:
        """Refuse `found` if it exceeds the field named `limit`."""
        allowed = getattr(self, limit)
        if found > allowed:
            raise ModelError(
                f"{what} is {found:,}, over the limit of {allowed:,}",
                location,
                f"If that is intended, pass Limits({limit}=N) or --limit {limit}=N",
            )


DEFAULT_LIMITS = Limits()
