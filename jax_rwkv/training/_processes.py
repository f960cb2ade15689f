"""Keeps the processes of one run in step: one that left alone would leave the others waiting."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def highest(number: int) -> int:
    """The largest of the numbers that the processes pass."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """Fails in every process if it fails in one. The block must not communicate."""
    try:
        yield
    except Exception:
        highest(1 + jax.process_index())
        raise
    if failed := highest(0):
        raise ValueError(f"Process {failed - 1} failed; its output says why.")


def on_first(action: Callable[[], T]) -> T | None:
    """Runs `action` in process 0, while the others wait to learn whether it failed."""
    with all_or_none():
        return action() if jax.process_index() == 0 else None


def check_same(settings: dict[str, Any]) -> None:
    if jax.process_count() == 1:
        return
    checksums = [zlib.crc32(json.dumps(value).encode()) for value in settings.values()]
    everyones = multihost_utils.process_allgather(np.array(checksums, np.uint32))
    for name, column in zip(settings, everyones.T, strict=True):
        if (column != column[0]).any():
            raise ValueError(
                f"The processes differ in their {name}. Give each the same flags and files."
            )
