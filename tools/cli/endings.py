"""Each way of ending as an exit status. Left to Python, most would give 1, which CI reads as no."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

NO_ANSWER = 2


def exit_status(run: Callable[[], int]) -> int:
    if sys.stderr is None:  # It was closed, and print() would turn to standard output.
        sys.stderr = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.stdout is None:
            raise OSError("standard output is closed")
        status = run()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        complaint = ""
    except (OSError, MemoryError) as error:
        complaint = f"error: {str(error) or 'out of memory'}\n"
    except Exception:
        complaint = f"{traceback.format_exc()}error: this is a fault of microtwin or of a plugin\n"
    with suppress(OSError):
        sys.stderr.write(complaint)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return NO_ANSWER
