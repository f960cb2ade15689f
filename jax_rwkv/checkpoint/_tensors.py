"""What the file formats and the layouts exchange."""

import contextlib
import math
import mmap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

BAND_ELEMENTS = 2**20
TRANSPOSE_STRIP = 64


class LazyTensor(NamedTuple):
    """A tensor that is fetched when needed, in parts, so that host memory never holds a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_rows: Callable[[slice], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return self.read_rows(slice(None))

    def read_bytes(self) -> np.ndarray:
        return np.ascontiguousarray(self.read()).reshape(-1).view(np.uint8)

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(BAND_ELEMENTS // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, self.read_rows(rows)

    def rearranged(self, change: Callable[[np.ndarray], np.ndarray]) -> "LazyTensor":
        """`change` may only move elements. Each band reads the whole, so it suits small tensors."""
        shape = change(np.broadcast_to(np.False_, self.shape)).shape
        return LazyTensor(shape, self.dtype, lambda rows: change(self.read())[rows])

    def reshaped(self, shape: tuple[int, ...]) -> "LazyTensor":
        return self if shape == self.shape else self.rearranged(lambda x: x.reshape(shape))

    def swapped(self) -> "LazyTensor":
        """With its last two axes exchanged, if it has two."""
        return self.rearranged(np.matrix_transpose) if len(self.shape) > 1 else self


Tensors = Mapping[str, LazyTensor]


class Content(NamedTuple):
    """A file's tensors, and the notes that this package keeps beside them."""

    tensors: Tensors
    notes: Mapping[str, str]


def in_memory(array: np.ndarray) -> LazyTensor:
    return LazyTensor(array.shape, array.dtype, array.__getitem__)


def transpose_into(target: np.ndarray, matrix: np.ndarray) -> None:
    """In strips that stay in cache, this is several times faster than NumPy's own copy."""
    bits = f"u{matrix.itemsize}"  # NumPy copies bfloat16 an element at a time.
    for start in range(0, len(matrix), TRANSPOSE_STRIP):
        strip = slice(start, start + TRANSPOSE_STRIP)
        target.view(bits)[:, strip] = matrix.view(bits)[strip].T


def copy_rows(
    file: BinaryIO,
    offset: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    strides: Sequence[int] | None,
    rows: slice,
) -> np.ndarray:
    """The map lasts for one call, since all that was read through it stays resident until then."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    whole = np.ndarray(shape, f"u{dtype.itemsize}", mapped, offset, strides)
    return np.array(whole[rows] if shape else whole).view(dtype)


class BadCheckpointError(ValueError):
    """What is wrong with a file's content. `blaming` adds which file."""


@contextlib.contextmanager
def blaming(culprit: object) -> Iterator[None]:
    try:
        yield
    except BadCheckpointError as error:
        # A file's own names are quoted in it, and they may hold terminal escapes.
        problem = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error)[:1000])
        raise ValueError(f"Cannot load {culprit}: {problem}") from error.__cause__


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name[:100] for name in sorted(names)[:3]) + more
