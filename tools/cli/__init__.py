"""The `microtwin` command."""

import atexit
import gc
from collections.abc import Sequence

from microtwin.tools.cli.endings import exit_status

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success, 1 for a negative answer and 2 for no answer."""

    def run() -> int:
        from microtwin.tools.cli.app import run_command  # Ctrl-C may come while NumPy loads.

        return run_command(arguments, loaded)

    def loaded() -> None:
        if arguments is None:
            gc.freeze()
            gc.enable()

    if arguments is None:
        # The process is ours. Looking for cycles among the modules' objects, as they load and
        # again at exit, would take a quarter of a short command's time.
        gc.disable()
        atexit.register(gc.freeze)
    return exit_status(run)
