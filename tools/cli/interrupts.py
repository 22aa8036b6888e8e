"""Repeating a Ctrl-C that a compiled module, as of numpy.random, swallows while it loads."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_AGAIN_SECONDS = 0.01


@contextmanager
def insistent_interrupts() -> Iterator[None]:
    """An interrupt that is dropped before the block ends comes again, in this block alone."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or (
        threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    ended = threading.Event()

    def again() -> None:
        if not ended.wait(_AGAIN_SECONDS):
            _thread.interrupt_main()

    class Interrupt(KeyboardInterrupt):
        def __del__(self) -> None:  # In a reference cycle, this may run during a later command.
            if not ended.is_set():
                threading.Thread(target=again, daemon=True).start()

    def interrupt(number: int, frame: object) -> None:
        raise Interrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
