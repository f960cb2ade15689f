"""States by the tokens that led to them."""

import bisect
import collections
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Value = TypeVar("Value")
TOKEN = np.dtype(np.int32)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two texts begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


class Match(NamedTuple, Generic[Value]):
    value: Value | None  # Of the longest entry that the tokens begin with.
    length: int  # That entry's.
    shared: int  # The most tokens that they share with any entry.


class PrefixCache(Generic[Value]):
    """Holds at most `capacity` bytes, keys included. The entry unused for longest goes first."""

    def __init__(self, capacity: int, value_bytes: int) -> None:
        self._capacity, self._value_bytes = capacity, value_bytes
        self._entries: collections.OrderedDict[bytes, Value] = collections.OrderedDict()
        self._sorted: list[bytes] = []  # The keys most like a text are its neighbours here.
        self.bytes = 0

    def could_hold(self, length: int) -> bool:
        return self._value_bytes + length * TOKEN.itemsize <= self._capacity

    def find(self, tokens: np.ndarray) -> Match[Value]:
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

    def add(self, tokens: np.ndarray, value: Value) -> None:
        key = tokens.astype(TOKEN).tobytes()
        if key not in self._entries:
            self._entries[key] = value
            bisect.insort(self._sorted, key)
            self.bytes += self._value_bytes + len(key)
        self._entries.move_to_end(key)
        while self.bytes > self._capacity:
            oldest, _ = self._entries.popitem(last=False)
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
            self.bytes -= self._value_bytes + len(oldest)
