"""What the file formats and the layouts exchange."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

BAND_ELEMENTS = 2**20


class LazyTensor(NamedTuple):
    """A tensor that is fetched when needed, in parts, so that host memory never holds a file."""

    shape: tuple[int, ...]
    read_rows: Callable[[slice], np.ndarray]

    def read(self) -> np.ndarray:
        return self.read_rows(slice(None))

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(BAND_ELEMENTS // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, self.read_rows(rows)


Tensors = Mapping[str, LazyTensor]


class BadCheckpointError(ValueError):
    """What is wrong with a file's content. `load` adds which file."""


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
