"""What the file formats and the layouts exchange."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np


class LazyTensor(NamedTuple):
    """A tensor that is fetched when needed, so that host memory holds one at a time."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = Mapping[str, LazyTensor]


class BadCheckpointError(ValueError):
    """What is wrong with a file's content. `load` adds which file."""


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
