"""Continuous batching: requests join and leave a pool of states at any step."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_rwkv.generation import _model
from jax_rwkv.generation._cache import PrefixCache
from jax_rwkv.generation._pool import Pool
from jax_rwkv.generation._programs import MOST_ALTERNATIVES, NOT_FINITE
from jax_rwkv.generation._request import Event, FinishReason, Request
from jax_rwkv.generation._sampling import DEFAULT_SAMPLING, Sampling, prepare
from jax_rwkv.generation._scheduler import WORTH_CACHING, Job, Piece, Scheduler, Shape
from jax_rwkv.generation._text import TextStream, checked_stops
from jax_rwkv.models import Network
from jax_rwkv.nn import checked_size
from jax_rwkv.tokenizer import Tokenizer

BATCH_SIZES = (1, 8, 64, 256)
PIECE_SHAPES = ((1, 128), (1, 1024), (8, 128))


class Engine:
    """Runs many requests at once, each in a slot of its own.

    One thread calls `step` and `warm_up`. Any thread may `submit`, `cancel` and read the counts.

    Args:
      model: its parameters are taken as they are now.
      tokenizer: needed for text and stop strings. Ids that it lacks are never generated.
      slots: how many requests run at once. Others wait, in order.
      cache_bytes: of device memory, for the states after texts that later prompts may begin with.
        It is taken at once, but for no more than 16 states a slot.
      batch_sizes: a step runs on the smallest of these that holds its requests; `slots` is always
        one. Each is a compiled program.
      piece_shapes: the (rows, tokens) in which prompts are read. Each is a compiled program.
    """

    def __init__(
        self,
        model: Network,
        tokenizer: Tokenizer | None = None,
        *,
        slots: int = 64,
        cache_bytes: int = 2**30,
        batch_sizes: Iterable[int] = BATCH_SIZES,
        piece_shapes: Iterable[Shape] = PIECE_SHAPES,
    ) -> None:
        self._vocab_size = _model.vocab_size_of("Engine", model)
        if tokenizer is not None and tokenizer.vocab_size > self._vocab_size:
            raise ValueError(
                f"Engine: the tokenizer has {tokenizer.vocab_size:,} tokens, but the model only "
                f"{self._vocab_size:,}."
            )
        self.tokenizer = tokenizer
        self.slots = slots = checked_size("Engine", "slots", slots)
        _model.checked_count("Engine", "cache_bytes", cache_bytes)
        sizes = {min(checked_size("Engine", "batch_sizes", n), slots) for n in batch_sizes}
        self._batch_sizes = sorted(sizes | {slots})
        shapes = [[checked_size("Engine", "piece_shapes", n) for n in s] for s in piece_shapes]
        if {len(shape) for shape in shapes} != {2}:
            raise ValueError(f"Engine: piece_shapes must be (rows, tokens) pairs; got {shapes}.")
        self._shapes = sorted({(min(rows, slots), size) for rows, size in shapes})
        self._is_float16 = _model.is_float16(model)
        self._usable_ids = self._vocab_size if tokenizer is None else tokenizer.vocab_size
        self._pool = Pool(model, slots, cache_bytes, self._usable_ids)
        self._cache = PrefixCache(self._pool.cache_slots)
        self._may_cache = 0  # In this step. Further states would only evict those.
        self._scheduler = Scheduler(slots, self._shapes, self._cache)
        # Whoever takes a request out of `_jobs` ends it, so threads need no lock.
        self._jobs: dict[Request, Job] = {}
        self._cancelled: collections.deque[Job] = collections.deque()

    @property
    def busy(self) -> bool:
        """Whether any request has yet to end."""
        return bool(self._jobs)

    @property
    def waiting(self) -> int:
        """The number of requests that have no slot yet."""
        return sum(job.slot is None for job in self._jobs.copy().values())

    @property
    def running(self) -> int:
        """The number of requests that have a slot."""
        return sum(job.slot is not None for job in self._jobs.copy().values())

    @property
    def cached_bytes(self) -> int:
        return len(self._cache) * self._pool.slot_bytes

    def warm_up(self) -> None:
        """Compiles every program now. Otherwise each is compiled when it is first needed."""
        with self._pool.context():
            self._pool.warm_up(self._batch_sizes, self._shapes)

    def submit(
        self,
        prompt: str | Sequence[int],
        max_tokens: int,
        sampling: Sampling = DEFAULT_SAMPLING,
        *,
        stop: str | Iterable[str] = (),
        seed: int = 0,
        state: Any = None,
        row: int = 0,
        alternatives: int = 0,
        keep_state: bool = False,
        cache_at: Iterable[int] = (),
    ) -> Request:
        """Queues a request. A bad one raises `ValueError` or `TypeError`, and changes nothing.

        Args:
          prompt: token ids or, with a tokenizer, text.
          stop: strings that end the reply, wherever tokens split them. They are not in its text.
          state: to start from, with batch 1; it is copied. The cache is then not used.
          seed, row: the draws are those of this row of a `Session` with this seed.
          alternatives: how many of the likeliest tokens each event lists, at most 20.
          keep_state: leave the final state in `Request.state`.
          cache_at: lengths of the prompt's prefixes that other prompts will begin with.
        """
        tokenizer, stops = self.tokenizer, checked_stops(stop)
        if stops and tokenizer is None:
            raise ValueError("Engine: stop strings need a tokenizer: Engine(model, tokenizer).")
        if isinstance(prompt, str) and tokenizer is not None:
            prompt = tokenizer.encode(prompt)
        hint = "For text, give the engine a tokenizer."
        ids = _model.checked_ids("Engine: prompt", prompt, self._vocab_size, hint, False)
        method, _ = prepare(sampling, self._vocab_size, self._usable_ids)
        cuts = {_model.checked_count("Engine", "cache_at", cut, len(ids)) for cut in cache_at}
        uses_cache = state is None and bool(self._cache.slots)
        with self._pool.context():
            state = None if state is None else self._pool.own_copy(state)
        job = Job(
            request=Request(len(ids)),
            prompt=ids,
            max_tokens=_model.checked_count("Engine", "max_tokens", max_tokens),
            method=method,
            sampling=sampling,
            seed_and_row=(
                _model.checked_seed("Engine", "seed", seed),
                _model.checked_seed("Engine", "row", row),
            ),
            text=None if tokenizer is None else TextStream(tokenizer.decoder(), stops),
            alternatives=_model.checked_count(
                "Engine", "alternatives", alternatives, MOST_ALTERNATIVES
            ),
            keep_state=keep_state,
            state=state,
            uses_cache=uses_cache,
            cuts=cuts if uses_cache else set(),
        )
        self._jobs[job.request] = job
        self._scheduler.arrivals.append(job)
        return job.request

    def cancel(self, request: Request) -> None:
        """Ends `request`, unless it has ended, without an event. Its slot is freed."""
        if (job := self._jobs.pop(request, None)) is not None:
            request.finish_reason = "cancelled"
            self._cancelled.append(job)

    def step(self) -> list[Event]:
        """Reads one piece of the prompts, and draws a token for each request that is past its own.

        It returns while the model is still reading those tokens, so the caller has about a step's
        time to handle the events without holding the device up.
        """
        scheduler, pool, self._may_cache = self._scheduler, self._pool, len(self._cache.slots)
        while self._cancelled:
            scheduler.remove(self._cancelled.popleft())
        with pool.context():
            for job in scheduler.admit():
                pool.occupy(_slot(job), job.cached_in, job.seed_and_row, job.sampling)
                if job.state is not None:
                    pool.restore(_slot(job), job.state)
                    job.state = None
            if piece := scheduler.next_piece():
                self._read(piece)
            done = [job for job in scheduler.decoding if not job.max_tokens]
            events = [Event(job.request, None, "", None, "length") for job in done]
            events = [event for event in events if self._end(event.request, "length")]
            if scheduler.decoding:
                events += self._decode(list(scheduler.decoding))
            elif piece:
                pool.wait()  # Or a long prompt would be queued whole, ahead of later requests.
        return events

    def _read(self, piece: Piece) -> None:
        for job, length in piece.lengths.items():
            # The next prompt often has all of this one but its last few tokens.
            near_the_end = len(job.prompt) - WORTH_CACHING
            if job.request.cached_tokens < job.position <= near_the_end < job.position + length:
                self._remember(job, job.prompt[: job.position])
        texts = [job.prompt[job.position :][:length] for job, length in piece.lengths.items()]
        self._pool.read(piece.shape, list(map(_slot, piece.lengths)), texts)
        for job, length in piece.lengths.items():
            self._scheduler.has_read(job, length)
            if job.position == len(job.prompt) or job.position in job.cuts:
                self._remember(job, job.prompt[: job.position])

    def _decode(self, jobs: list[Job]) -> list[Event]:
        results = self._pool.draw(
            next(size for size in self._batch_sizes if size >= len(jobs)),
            list(map(_slot, jobs)),
            max(job.method for job in jobs),
            any(job.alternatives for job in jobs),
        )
        # First tokens alone do not wait for the next step to be queued, which takes milliseconds.
        if any(job.request.tokens for job in jobs):
            self._pool.read_drawn()
        rows = zip(jobs, *(np.array(result).tolist() for result in results), strict=False)
        return [event for row in rows if (event := self._take(*row))]

    def _take(
        self,
        job: Job,
        token: int,
        log_probability: float,
        best: Sequence[int] = (),
        of_best: Sequence[float] = (),
    ) -> Event | None:
        """Gives a request its next token, unless it was cancelled meanwhile."""
        request = job.request
        if request.finish_reason:
            return None
        if token == NOT_FINITE:
            request.error = "Engine: " + _model.not_finite("this request", self._is_float16)
            return Event(request, None, "", None, "error") if self._end(request, "error") else None
        request.tokens.append(token)
        is_stop, is_last = token in job.sampling.stop_tokens, len(request.tokens) == job.max_tokens
        text = job.text.add(() if is_stop else (token,), is_stop or is_last) if job.text else ""
        request.text += text
        stopped = is_stop or (job.text is not None and job.text.stopped)
        reason: FinishReason | None = "stop" if stopped else "length" if is_last else None
        if reason:
            if read := request.tokens[: -1 if is_stop else None]:
                self._remember(job, np.concatenate([job.prompt, read]))
            if not self._end(request, reason):
                return None
        alternatives = tuple(zip(best[: job.alternatives], of_best, strict=False))
        return Event(request, token, text, log_probability, reason, alternatives)

    def _remember(self, job: Job, tokens: np.ndarray) -> None:
        if job.uses_cache and self._may_cache and (slot := self._cache.add(tokens)) is not None:
            self._may_cache -= 1
            self._pool.copy(slot, _slot(job))

    def _end(self, request: Request, reason: FinishReason) -> bool:
        if (job := self._jobs.pop(request, None)) is None:
            return False
        if job.keep_state and reason != "error":
            request.state = self._pool.state(_slot(job))
        self._scheduler.remove(job)
        request.finish_reason = reason
        return True


def _slot(job: Job) -> int:
    assert job.slot is not None
    return job.slot
