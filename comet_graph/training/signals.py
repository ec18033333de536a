"""Lets Ctrl-C and SIGTERM wait until the step is finished and saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType


@dataclass
class StopRequest:
    number: int = 0  # of the signal, once one has come


@contextlib.contextmanager
def deferred(impatient: bool) -> Iterator[StopRequest]:
    """If `impatient`, a second Ctrl-C stops at once. torchrun repeats signals, so there it mustn't."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if impatient and request.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
