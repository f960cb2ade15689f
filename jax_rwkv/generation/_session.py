"""A batch of texts that a model reads and continues."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv.generation import _model
from jax_rwkv.generation._programs import (
    FINISHED,
    NOT_FINITE,
    Drawn,
    Memory,
    Programs,
    Progress,
    nothing_drawn,
    piece_of,
    row_keys,
)
from jax_rwkv.generation._sampling import DEFAULT_SAMPLING, Method, Sampling, prepare
from jax_rwkv.models import Network
from jax_rwkv.nn import checked_size

Prompts = Sequence[Sequence[int]]
PROGRAMS = Programs()


class Session:
    """A batch of texts, one per row. Each call reads more of them and generates what follows.

    Args:
      model: its parameters are taken as they are now.
      state: to start from, as `Session.state` or a model's call gave it; it is copied. A batch
        of 1 is broadcast.
      seed: for the random draws.
      prefill_size: prompts are read in pieces of this many tokens, so that every length uses one
        compiled program. Larger pieces are faster on long prompts.
    """

    def __init__(
        self, model: Network, state: Any = None, *, seed: int = 0, prefill_size: int = 256
    ) -> None:
        self._vocab_size = _model.vocab_size_of("Session", model)
        self._seed = _model.checked_seed("Session", "seed", seed)
        self._prefill_size = checked_size("Session", "prefill_size", prefill_size)
        self._model = _model.flatten(model)
        self._is_float16 = _model.is_float16(model)
        self._default_start = model.initial_state(1)
        self._start = self._default_start if state is None else state
        self._memory: Memory | None = None
        self._progress: Progress | None = None
        self._drawn: Drawn | None = None
        self._calls = 0

    @property
    def state(self) -> Any:
        """A copy of the state after every token that was read or generated."""
        state = self._start if self._memory is None else self._memory.state
        return jax.tree.map(jnp.copy, _model.as_state(state, self._default_start))

    def generate(
        self, prompts: Prompts, max_tokens: int, sampling: Sampling = DEFAULT_SAMPLING
    ) -> list[list[int]]:
        """Appends a prompt to each row, then up to `max_tokens` new tokens, which it returns.

        A row that stops early ends with its stop token. After the first call, prompts may be empty.
        """
        steps = list(self.stream(prompts, max_tokens, sampling))
        return [
            [t for step in steps if (t := step[row]) is not None] for row in range(len(prompts))
        ]

    def stream(
        self, prompts: Prompts, max_tokens: int, sampling: Sampling = DEFAULT_SAMPLING
    ) -> Iterator[list[int | None]]:
        """As `generate`, but yields each step's token for each row; None where a row has stopped.

        Nothing is generated ahead, so the session may go on from wherever the caller leaves off.
        """
        method = self._start_call(prompts, max_tokens, sampling)
        return self._steps(self._calls, max_tokens, method, {FINISHED, *sampling.stop_tokens})

    def _steps(
        self, call: int, max_tokens: int, method: Method, ends: set[int]
    ) -> Iterator[list[int | None]]:
        assert self._memory is not None
        how = method, self._model[0].implementation
        for _ in range(max_tokens):
            if call != self._calls:
                raise RuntimeError("Session: this stream was ended by a later call.")
            logits = self._memory.logits
            self._progress, drawn = PROGRAMS.draw(self._progress, self._drawn, logits, None, *how)
            self._drawn = drawn
            drawn.tokens.copy_to_host_async()
            # The device reads these tokens while the caller has them.
            self._memory = PROGRAMS.read(1)(*self._model, self._memory, drawn.piece, False)
            tokens = np.array(drawn.tokens).tolist()
            if NOT_FINITE in tokens:
                problem = _model.not_finite(f"row {tokens.index(NOT_FINITE)}", self._is_float16)
                raise FloatingPointError(f"Session: {problem}")
            yield [None if token == FINISHED else token for token in tokens]
            if ends.issuperset(tokens):
                return

    def _start_call(self, prompts: Prompts, max_tokens: int, sampling: Sampling) -> Method:
        """Checks everything before the session changes, then reads the prompts."""
        _model.checked_count("Session", "max_tokens", max_tokens)
        method, rules = prepare(sampling, self._vocab_size)
        texts = self._checked(prompts)
        rows, size = len(texts), self._prefill_size
        if self._progress is None:
            state = _model.checked_state("Session", self._start, self._default_start, rows)
            logits = jnp.zeros((rows, self._vocab_size), jnp.float32)
            self._memory, self._start = Memory(_model.with_batch(state, rows), logits), None
            self._progress = PROGRAMS.begin(row_keys(self._seed, jnp.arange(rows)), rules)
            self._drawn = nothing_drawn(rows)
        self._calls += 1
        for start in range(0, max(map(len, texts)), size):
            piece = piece_of([text[start:] for text in texts], rows, size)
            self._memory = PROGRAMS.read(size)(*self._model, self._memory, piece, False)
        self._progress = PROGRAMS.begin_again(self._progress, rules)  # While the device reads.
        return method

    def _checked(self, prompts: Prompts) -> list[np.ndarray]:
        hint, goes_on = "For one text, pass [tokenizer.encode(text)].", self._memory is not None
        texts = [
            _model.checked_ids(f"Session: prompts[{row}]", ids, self._vocab_size, hint, goes_on)
            for row, ids in enumerate(prompts)
        ]
        if not texts:
            raise ValueError("Session: prompts must hold at least one prompt.")
        if self._memory is not None and len(texts) != len(self._memory.logits):
            raise ValueError(
                f"Session: it has {len(self._memory.logits)} row(s), but got {len(texts)} "
                "prompt(s). Make a new Session for other texts."
            )
        return texts
