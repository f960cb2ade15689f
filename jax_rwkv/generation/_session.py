"""A batch of texts that a model reads and continues."""

import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv.generation import _programs
from jax_rwkv.generation._programs import FINISHED, LONGEST_BURST, NOT_FINITE, Memory, Progress
from jax_rwkv.generation._sampling import Sampling, prepare
from jax_rwkv.models import RWKV, BlockState, State, check_state
from jax_rwkv.nn import checked_size

Prompts = Sequence[Sequence[int]]
DEFAULT_SAMPLING = Sampling()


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
        self,
        model: RWKV,
        state: Sequence[BlockState] | None = None,
        *,
        seed: int = 0,
        prefill_size: int = 256,
    ) -> None:
        if not isinstance(model, RWKV):
            raise TypeError(f"Session: model must be an RWKV; got {type(model).__name__}.")
        if not 0 <= operator.index(seed) < 2**32:
            raise ValueError(f"Session: seed must be in 0..2^32-1; got {seed}.")
        self._leaves, self._structure = jax.tree.flatten(model)
        self._vocab_size = model.config.vocab_size
        self._default_start = model.initial_state(1)
        self._start = self._default_start if state is None else state
        self._seed = seed
        self._prefill_size = checked_size("Session", "prefill_size", prefill_size)
        self._memory: Memory | None = None
        self._calls = 0

    @property
    def state(self) -> State:
        """A copy of the state after every token that was read or generated."""
        current = self._start if self._memory is None else self._memory.state
        copy: State = jax.tree.map(jnp.copy, tuple(current))
        return copy

    def generate(
        self, prompts: Prompts, max_tokens: int, sampling: Sampling = DEFAULT_SAMPLING
    ) -> list[list[int]]:
        """Appends a prompt to each row, then up to `max_tokens` new tokens, which it returns.

        A row that stops early ends with its stop token. After the first call, prompts may be empty.
        """
        rows: list[list[int]] = [[] for _ in prompts]
        for burst in self._start_call(prompts, max_tokens, sampling, LONGEST_BURST):
            for row, tokens in zip(rows, burst.T, strict=True):
                row += tokens[tokens != FINISHED].tolist()
        return rows

    def stream(
        self, prompts: Prompts, max_tokens: int, sampling: Sampling = DEFAULT_SAMPLING
    ) -> Iterator[list[int | None]]:
        """As `generate`, but yields each step's token for each row; None where a row has stopped.

        Nothing is generated ahead, so the session may go on from wherever the caller leaves off.
        """
        bursts = self._start_call(prompts, max_tokens, sampling, 1)
        return ([None if t == FINISHED else int(t) for t in burst[0]] for burst in bursts)

    def _start_call(
        self, prompts: Prompts, max_tokens: int, sampling: Sampling, burst_size: int
    ) -> Iterator[np.ndarray]:
        """Checks everything before the session changes, reads the prompts, and gives the bursts."""
        if operator.index(max_tokens) < 0:
            raise ValueError(f"Session: max_tokens must be 0 or more; got {max_tokens}.")
        method, rules = prepare(sampling, self._vocab_size)
        self._read(self._checked(prompts))
        self._calls += 1

        def bursts(call: int) -> Iterator[np.ndarray]:
            shape = len(prompts), self._vocab_size
            progress = Progress(jnp.zeros(shape, jnp.float32), jnp.ones(shape[:1], bool))
            for done in range(0, max_tokens, burst_size):
                if call != self._calls:
                    raise RuntimeError("Session: this stream was ended by a later call.")
                count = np.int32(min(burst_size, max_tokens - done))
                self._memory, progress, drawn = _programs.decode(
                    self._structure, self._leaves, self._memory, progress, count, method, rules
                )
                drawn = np.asarray(drawn)[:count]
                if (broken := (drawn == NOT_FINITE).any(0)).any():
                    raise FloatingPointError(
                        f"Session: the logits of row {broken.argmax()} are not finite. If the "
                        "model computes in float16, it has overflowed: use bfloat16."
                    )
                if (drawn == FINISHED).all():
                    return
                yield drawn

        return bursts(self._calls)

    def _checked(self, prompts: Prompts) -> list[np.ndarray]:
        rows = [np.asarray(list(p) if isinstance(p, bytes) else p) for p in prompts]
        for index, row in enumerate(rows):
            name = f"Session: prompts[{index}]"
            if row.ndim != 1 or (row.size and not np.issubdtype(row.dtype, np.integer)):
                raise TypeError(
                    f"{name} must be a list of token ids; got {prompts[index]!r:.40}. "
                    "For one text, pass [tokenizer.encode(text)]."
                )
            if (outside := row[(row < 0) | (row >= self._vocab_size)]).size:
                raise ValueError(f"{name} must be in 0..{self._vocab_size - 1}; got {outside[0]}.")
            if not row.size and self._memory is None:
                raise ValueError(f"{name} is empty. To start a new document, pass [0].")
        if not rows:
            raise ValueError("Session: prompts must hold at least one prompt.")
        if self._memory is not None and len(rows) != len(self._memory.logits):
            raise ValueError(
                f"Session: it has {len(self._memory.logits)} row(s), but got {len(rows)} "
                "prompt(s). Make a new Session for other texts."
            )
        return rows

    def _read(self, prompts: list[np.ndarray]) -> None:
        if self._memory is None:
            rows = jnp.arange(len(prompts))
            state = check_state(self._start, self._default_start, rows)
            self._memory = Memory(
                jax.tree.map(jnp.copy, state),
                jnp.zeros((len(rows), self._vocab_size), jnp.float32),
                jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(self._seed), rows),
            )
            self._start = ()
        size = self._prefill_size
        for start in range(0, max(map(len, prompts)), size):
            pieces = [prompt[start : start + size] for prompt in prompts]
            tokens = np.stack([np.pad(piece, (0, size - len(piece))) for piece in pieces])
            lengths = np.array(list(map(len, pieces)), np.int32)
            self._memory = _programs.prefill(
                self._structure, self._leaves, self._memory, tokens.astype(np.int32), lengths
            )
