"""The `microtwin` command."""

import atexit
import gc
from collections.abc import Sequence

from microtwin.tools.cli.endings import exit_status

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status 0 is success, 1 a negative answer, and 2 any failure to give an answer."""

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
