"""Turning every failure into exit status 2, since CI takes Python's own 1 for a negative answer."""

import errno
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
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Redirected on Windows, it has a legacy encoding.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        if sys.stdout is None:
            raise OSError("standard output is closed")
        status = run()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError as error:
        complaint = f"error: {str(error) or 'out of memory'}\n"
    except OSError as error:
        complaint = "" if _is_closed_pipe(error) else f"error: {error}\n"
    except Exception:
        complaint = f"{traceback.format_exc()}error: this is a bug in microtwin or in a plugin\n"
    with suppress(OSError):
        sys.stderr.write(complaint)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return NO_ANSWER


def _is_closed_pipe(error: OSError) -> bool:
    on_windows = os.name == "nt" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)
