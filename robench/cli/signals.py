"""Ctrl-C and SIGTERM: both unwind the stack, so that scratch files and workers go, and end with one line."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which typer would turn into a silent exit."""


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(signal.Signals(number))


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    heeded = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, _stop) for number in heeded}
    try:
        yield
    except Stopped as stopped:
        (number,) = stopped.args
        print(f"Stopped by {number.name}.", *getattr(stopped, "__notes__", ()), file=sys.stderr)
        sys.exit(128 + number)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
