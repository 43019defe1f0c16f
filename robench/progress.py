"""Progress and messages. Both go to standard error, and only inside `shown()`; messages are also logged."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

SECONDS_BETWEEN_LINES = 15

Advance = Callable[[float], None]

_log = logging.getLogger("robench")
_shown = ContextVar("shown", default=False)


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    token = _shown.set(enabled)
    try:
        yield
    finally:
        _shown.reset(token)


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(message: str) -> None:
    _log.info(message)
    if _shown.get():
        print(printable(message), file=sys.stderr)


@contextmanager
def task(title: str, total: float) -> Iterator[Advance]:
    """Yields a function that adds to the work done."""
    if not _shown.get():
        yield lambda amount: None
    elif sys.stderr.isatty():
        with _bar(printable(title), total) as advance:
            yield advance
    else:
        yield _lines(title, total)


@contextmanager
def shares_of(total: float, advance: Advance) -> Iterator[Advance]:
    """For work that reports shares of itself, and only roughly. In the end it has advanced by exactly `total`."""
    left = total

    def advance_by_share(share: float) -> None:
        nonlocal left
        amount = min(share * total, left)
        left -= amount
        advance(amount)

    yield advance_by_share
    advance(left)


_bar_is_live = ContextVar("bar_is_live", default=False)


@contextmanager
def _bar(title: str, total: float) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
        disable=_bar_is_live.get(),
    )
    token = _bar_is_live.set(True)
    try:
        with bar:
            identity = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(identity, amount)
    finally:
        _bar_is_live.reset(token)


def _lines(title: str, total: float) -> Advance:
    started = last_line = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if now - last_line > SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            say(f"{title}: {done / total:.0%}, about {left} left")

    return advance
