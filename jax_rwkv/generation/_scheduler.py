"""Which requests hold a slot, and which tokens are read next. Nothing here touches a device."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_rwkv.generation._cache import PrefixCache, shared_length
from jax_rwkv.generation._request import Request
from jax_rwkv.generation._sampling import Method, Sampling
from jax_rwkv.generation._text import TextStream

Shape = tuple[int, int]  # Rows, and tokens in each.
PIECE_OVERHEAD = 128  # Fetching the weights takes about as long as computing this many tokens.
WORTH_CACHING = 16  # Fewer tokens than this are not worth a state of their own.


@dataclasses.dataclass(eq=False)
class Job:
    """A request as the engine sees it."""

    request: Request
    prompt: np.ndarray
    max_tokens: int
    method: Method
    sampling: Sampling
    seed_and_row: tuple[int, int]
    text: TextStream | None
    alternatives: int
    keep_state: bool
    state: Any  # The caller's, to start from.
    uses_cache: bool
    cuts: set[int]  # Positions at which a piece must end, so that the state there is cached.
    slot: int | None = None
    cached_in: int | None = None  # The slot to start from.
    position: int = 0  # How much of the prompt has been read.
    awaits: "tuple[Job, int] | None" = None  # A job that will cache a prefix, and its length.

    @property
    def readable(self) -> int:
        ahead = (cut for cut in self.cuts if cut > self.position)
        return min(ahead, default=len(self.prompt)) - self.position


class Piece(NamedTuple):
    shape: Shape
    lengths: dict[Job, int]


class Scheduler:
    """A job waits for a slot, then reads its prompt in turn with others, then decodes."""

    def __init__(self, slots: int, shapes: Sequence[Shape], cache: PrefixCache) -> None:
        self._shapes, self._cache = sorted(shapes), cache
        self._free = list(reversed(range(slots)))
        self.arrivals: collections.deque[Job] = collections.deque()  # Other threads append here.
        # Dictionaries serve as ordered sets.
        self._waiting: dict[Job, None] = {}
        self._reading: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}

    def admit(self) -> Iterator[Job]:
        """Gives slots to waiting jobs, the oldest first."""
        while self.arrivals:
            if (job := self.arrivals.popleft()).request.finish_reason is None:
                self._waiting[job] = None
        most_readers = max(2, self._shapes[-1][0])
        for job in list(self._waiting) if self._free else ():
            if not self._free or len(self._reading) >= most_readers:
                return
            if job.uses_cache and not self._resume(job):
                continue
            del self._waiting[job]
            job.slot = self._free.pop()
            self._enqueue(job)
            yield job

    def _resume(self, job: Job) -> bool:
        """Starts `job` from the cache, unless another job is about to cache more of its prompt."""
        if job.awaits and job.awaits[0] in self._reading and job.awaits[0].position < job.awaits[1]:
            return False
        job.awaits, match = None, self._cache.find(job.prompt)
        for other in self._reading:
            shared = shared_length(job.prompt, other.prompt) if other.uses_cache else 0
            if shared > other.position and shared >= match.length + WORTH_CACHING:
                other.cuts.add(shared)
                job.awaits = other, shared
                return False
        if match.shared >= match.length + WORTH_CACHING:  # Two texts part here; more may.
            job.cuts.add(match.shared)
        job.cached_in, job.position = match.slot, match.length
        job.request.cached_tokens = match.length
        return True

    def _enqueue(self, job: Job) -> None:
        (self._reading if job.position < len(job.prompt) else self.decoding)[job] = None

    def next_piece(self) -> Piece | None:
        """The shape that reads the most tokens for its cost. It serves the job next in turn."""

        def filled(shape: Shape) -> Piece:
            rows, size = shape
            return Piece(shape, {j: min(j.readable, size) for j in list(self._reading)[:rows]})

        def worth(piece: Piece) -> float:
            return sum(piece.lengths.values()) / (piece.shape[0] * piece.shape[1] + PIECE_OVERHEAD)

        return max(map(filled, self._shapes), key=worth) if self._reading else None

    def has_read(self, job: Job, length: int) -> None:
        job.position += length
        del self._reading[job]  # To the back, so that a long prompt holds up no short one.
        self._enqueue(job)

    def remove(self, job: Job) -> None:
        for jobs in (self._waiting, self._reading, self.decoding):
            jobs.pop(job, None)
        if job.slot is not None:
            self._free.append(job.slot)
        job.slot = job.awaits = None
