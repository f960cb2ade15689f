"""Which slot holds the state after which tokens."""

import bisect
import collections
from typing import NamedTuple

import numpy as np

TOKEN = np.dtype(np.int32)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two texts begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


class Match(NamedTuple):
    slot: int | None  # Of the longest entry that the tokens begin with.
    length: int  # That entry's.
    shared: int  # The most tokens that they share with any entry.


class PrefixCache:
    """Hands out `slots`. When none is left, it takes the one that was unused for longest."""

    def __init__(self, slots: range) -> None:
        self.slots = slots
        self._entries: collections.OrderedDict[bytes, int] = collections.OrderedDict()
        self._sorted: list[bytes] = []  # The keys most like a text are its neighbours here.

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, tokens: np.ndarray) -> Match:
        def shared_with(key: bytes) -> int:
            return shared_length(tokens, np.frombuffer(key, TOKEN))

        wanted = tokens.astype(TOKEN).tobytes()
        place = bisect.bisect(self._sorted, wanted)
        shared = max(map(shared_with, self._sorted[max(place - 1, 0) : place + 1]), default=0)
        while place:
            key = self._sorted[place - 1]
            if wanted.startswith(key):
                self._entries.move_to_end(key)
                return Match(self._entries[key], len(key) // TOKEN.itemsize, shared)
            # A prefix of the text that sorts before this key is a prefix of the key too.
            place = bisect.bisect(self._sorted, wanted[: shared_with(key) * TOKEN.itemsize])
        return Match(None, 0, shared)

    def add(self, tokens: np.ndarray) -> int | None:
        """The slot to copy the state after `tokens` to, or None if one has it already."""
        key = tokens.astype(TOKEN).tobytes()
        if key in self._entries:
            self._entries.move_to_end(key)
            return None
        if len(self) < len(self.slots):
            slot = self.slots[len(self)]
        else:
            oldest, slot = self._entries.popitem(last=False)
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
        self._entries[key] = slot
        bisect.insort(self._sorted, key)
        return slot
