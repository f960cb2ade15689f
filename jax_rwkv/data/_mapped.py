"""Arrays that stay on disk."""

import mmap
from typing import IO

import numpy as np
from numpy.typing import DTypeLike


class MappedFile:
    """A file's bytes by memory map. The map outlives the file's handle, and its name."""

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self.size = file.seek(0, 2)
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else None

    def array(self, dtype: DTypeLike, count: int = -1, offset: int = 0) -> np.ndarray:
        return np.frombuffer(self._map or b"", dtype, count, offset)

    def release(self) -> None:
        """Leaves the pages read so far to the system's cache, or they would count as our memory."""
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)
