"""Which documents share a row. Only their lengths are read, and the plan stays on disk."""

import bisect
import contextlib
import tempfile

import numpy as np

from jax_rwkv.data._dataset import WINDOW, Dataset, Span
from jax_rwkv.data._mapped import MappedFile


def best_fit(widths: np.ndarray, capacity: int) -> np.ndarray:
    """A row for each width: the longest goes first, into the fullest row that has room for it."""
    order = np.argsort(-widths, kind="stable")
    shortest = int(widths.min(initial=capacity))
    rows, num_rows = [], 0
    open_rows: list[int] = []  # Each as room * WINDOW + row, sorted.
    for width in widths[order].tolist():
        place = bisect.bisect_left(open_rows, width * WINDOW)
        if place < len(open_rows):
            room, row = divmod(open_rows.pop(place), WINDOW)
        else:
            room, row, num_rows = capacity, num_rows, num_rows + 1
        rows.append(row)
        if room - width >= shortest:
            bisect.insort(open_rows, (room - width) * WINDOW + row)
    return np.array(rows, np.int64)[np.argsort(order)]


class Rows:
    """The rows of an epoch, which hold each target once, except those of chats that fit in none.

    A text longer than a row fills rows of its own, and its rest is packed like a short one. Those
    full rows come first in the numbering.
    """

    def __init__(self, dataset: Dataset, length: int, packed: bool) -> None:
        self._dataset, self._length = dataset, length
        self.split_texts = self.dropped_chats = self.longest = self.num_targets = 0
        self._num_full = self._num_items = 0
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(4)]
            for items in dataset._windows():
                for file, table in zip(files, self._plan(items, packed), strict=True):
                    file.write(table.astype(np.int64).data)
            self._files = [MappedFile(file) for file in files]
        tables = (file.array(np.int64) for file in self._files)
        self._long_items, self._full_before, self._packed_items, self._row_ends = tables

    def _plan(self, items: np.ndarray, packed: bool) -> tuple[np.ndarray, ...]:
        starts, stops, is_text = self._dataset._spans(items)
        sizes = stops - starts
        is_long = sizes > self._length
        self.longest = max(self.longest, int(sizes.max()))
        self.split_texts += int((is_long & is_text).sum())
        self.dropped_chats += int((is_long & ~is_text).sum())
        kept = (sizes > 0) & (is_text | ~is_long)
        items, sizes, is_long = items[kept], sizes[kept], is_long[kept]
        full, rest = np.divmod(sizes - 1, self._length)
        rows = best_fit(rest + 2, self._length + 1) if packed else np.arange(len(items))
        full_before = self._num_full + np.cumsum(full) - full
        row_ends = self._num_items + np.cumsum(np.bincount(rows))
        self._num_full += int(full.sum())
        self._num_items += len(items)
        self.num_targets += int(sizes.sum())
        by_row = items[np.argsort(rows, kind="stable")]
        return items[is_long], full_before[is_long], by_row, row_ends

    def __len__(self) -> int:
        return self._num_full + len(self._row_ends)

    def spans(self, row: int) -> list[Span]:
        length = self._length
        if row < self._num_full:
            place = int(np.searchsorted(self._full_before, row, "right")) - 1
            (span,) = self._dataset._spans_of(self._long_items[place : place + 1])
            return [span.cut((row - int(self._full_before[place])) * length, length)]
        row -= self._num_full
        items = self._packed_items[self._row_ends[row - 1] if row else 0 : self._row_ends[row]]
        spans = self._dataset._spans_of(items)
        return [span.cut((span.size - 1) // length * length, length) for span in spans]

    def release(self) -> None:
        for file in self._files:
            file.release()
