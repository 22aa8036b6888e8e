"""Repeating a Ctrl-C that a compiled module, as of numpy.random, swallows while it loads."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_AGAIN_SECONDS = 0.01


@contextmanager
def insistent_interrupts() -> Iterator[None]:
    """An interrupt that is dropped before the block ends comes again."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or (
        threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Interrupt(KeyboardInterrupt):
    def __del__(self) -> None:
        if _is_insisting():
            timer = threading.Timer(_AGAIN_SECONDS, _again)
            timer.daemon = True
            timer.start()


def _is_insisting() -> bool:
    return signal.getsignal(signal.SIGINT) is _interrupt


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupt


def _again() -> None:
    if _is_insisting():
        _thread.interrupt_main()
