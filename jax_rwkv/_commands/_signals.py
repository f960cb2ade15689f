"""Signals that ask for a stop, and must not interrupt an engine's step."""

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_signal(number: int, action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)
