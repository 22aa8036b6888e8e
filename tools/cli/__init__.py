"""The `microtwin` command."""

import signal
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status 0 is success, 1 a negative answer, 2 bad input or usage."""
    try:
        from microtwin.tools.cli.app import run_command  # Ctrl-C may come while NumPy loads.

        return run_command(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
