"""The compiled programs of generation. They update what they are given in place.

With `slots`, their arrays are pools of which row i uses `slots[i]`; with None, each row has its
own. Drawing and reading are two programs: the host gets a token while the model is still reading
it, and has that long to queue the next step. Nor does a new kind of sampling compile the model.
A loop on the device would be slower: XLA waits for each turn before it launches the next.

A step allocates nothing that outlasts it: when an array moves, XLA records its CUDA graph again.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv import Implementation
from jax_rwkv._binding import compiler_options
from jax_rwkv.generation import _draw, _model
from jax_rwkv.generation._draw_rows import draw_rows, rows_of, with_rows
from jax_rwkv.generation._model import Structure
from jax_rwkv.generation._sampling import Method, Rules
from jax_rwkv.models import Network
from jax_rwkv.ops import copies

MOST_ALTERNATIVES = 20
FINISHED = -1  # In place of a token: the row has stopped.
NOT_FINITE = -2  # In place of a token: the row's logits held NaN or infinity.
NO_SLOT = -1


class Memory(NamedTuple):
    """What the model knows of each text."""

    state: Any
    logits: jax.Array  # float32 [B, V], for the next token.


class Progress(NamedTuple):
    """How each row draws, and what it has drawn."""

    keys: jax.Array  # The data of a key per row, so that no row's draws depend on another's.
    counts: jax.Array  # float32 [B, V]
    running: jax.Array  # bool [B]
    rules: Rules  # Each with a first axis B.


class Drawn(NamedTuple):
    tokens: jax.Array  # int32 [B], or FINISHED or NOT_FINITE.
    log_probabilities: jax.Array
    piece: jax.Array  # For `read`, ready made, since any operation between programs is a dispatch.


def piece_of(
    texts: list[np.ndarray],
    rows: int,
    size: int,
    slots: Sequence[int] = (),
    sources: Sequence[int] = (),
) -> np.ndarray:
    """What `read` takes, as one array, since each is a transfer.

    A row has `size` tokens, how many of them are real, its slot, and a slot to copy there first.
    """
    places = np.full((rows, 2), NO_SLOT, np.int32)
    places[: len(slots), 0], places[: len(sources), 1] = slots, sources
    return np.column_stack([*_model.padded(texts, rows, size), places])


def row_keys(seed: Any, rows: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows))


def begin(keys: jax.Array, rules: Rules) -> Progress:
    """Rows that have drawn nothing yet, all with the same rules."""
    rules = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(keys), *x.shape)), rules)
    counts = jnp.zeros(rules.banned.shape, jnp.float32)
    return Progress(keys, counts, jnp.ones(len(keys), bool), rules)


def begin_again(progress: Progress, rules: Rules) -> Progress:
    return begin(progress.keys, rules)


def _features(
    model: Network, tokens: jax.Array, state: Any, mask: jax.Array, slots: jax.Array | None
) -> tuple[jax.Array, Any]:
    if slots is not None and "slots" in inspect.signature(model.features).parameters:
        return model.features(tokens, state, mask, slots=slots)  # type: ignore[call-arg]
    x, rows = model.features(tokens, rows_of(state, slots), mask)
    return x, with_rows(state, slots, rows)


def advance(
    model: Network,
    memory: Memory,
    tokens: jax.Array,
    lengths: jax.Array,
    slots: jax.Array | None = None,
) -> Memory:
    """Reads the first `lengths` [B] of `tokens` [B, T]."""
    mask = jnp.arange(tokens.shape[1]) < lengths[:, None]
    x, state = _features(model, tokens, memory.state, mask, slots)
    if tokens.shape[1] > 1:
        # Two tokens: for a single one, XLA without Triton would widen the whole head to float32.
        places = jnp.maximum(lengths[:, None] - jnp.array([[1, 2]], lengths.dtype), 0)
        x = jnp.take_along_axis(x, places[..., None], axis=1)
    logits = _model.logits_of(model, x)[:, 0]
    if slots is None:
        return Memory(state, jnp.where(lengths[:, None] > 0, logits, memory.logits))
    return Memory(state, with_rows(memory.logits, jnp.where(lengths > 0, slots, -1), logits))


def draw(
    logits: jax.Array,
    progress: Progress,
    slots: jax.Array | None,
    method: Method,
    implementation: Implementation | None = "xla",
) -> tuple[Progress, Drawn]:
    """Draws a token for each row that is running. In a pool, a stop token is left unread."""
    rules = progress.rules
    keys, was_running, stops = rows_of((progress.keys, progress.running, rules.stops), slots)
    pairs = jax.random.key_data(jax.vmap(jax.random.split)(jax.random.wrap_key_data(keys)))
    tokens, log_probabilities, finite, counts = draw_rows(
        pairs[:, 1], slots, logits, progress.counts, rules, method, implementation
    )
    drew = was_running & finite
    running = drew & ~jax.vmap(lambda stops, token: stops[token])(stops, tokens)
    keys = jnp.where(was_running[:, None], pairs[:, 0], keys)
    keys, running_pool = with_rows((progress.keys, progress.running), slots, (keys, running))
    nowhere = jnp.full_like(tokens, NO_SLOT)
    length, place = (drew, nowhere) if slots is None else (running, slots)
    return Progress(keys, counts, running_pool, rules), Drawn(
        jnp.where(drew, tokens, jnp.where(was_running, NOT_FINITE, FINISHED)),
        log_probabilities,
        jnp.stack([tokens, length.astype(jnp.int32), place, nowhere], axis=1),
    )


def draw_into(
    progress: Progress,
    spent: Drawn,
    logits: jax.Array,
    slots: jax.Array | None,
    method: Method,
    implementation: Implementation | None,
) -> tuple[Progress, Drawn]:
    """`draw`, in the buffers of an earlier result. In another order, XLA would swap buffers."""
    return draw(logits, progress, slots, method, implementation)


def nothing_drawn(rows: int) -> Drawn:
    arrays: Any = np.zeros(rows, np.int32), np.zeros(rows, np.float32), piece_of([], rows, 1)
    return Drawn(*arrays)


def read(
    structure: Structure, leaves: list[Any], memory: Memory, piece: jax.Array, in_pool: bool
) -> Memory:
    """Reads a `piece_of`. One of a single token copies nothing, which keeps decoding lean."""
    tokens, (lengths, slots, sources) = piece[:, :-3], piece[:, -3:].T
    if in_pool and tokens.shape[1] > 1:
        memory = _copied(memory, slots, sources, structure.implementation)
    return advance(structure.model(leaves), memory, tokens, lengths, slots if in_pool else None)


def alternatives(logits: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda row: _draw.likeliest(row, MOST_ALTERNATIVES))(rows_of(logits, slots))


def _copied(
    memory: Memory, slots: jax.Array, sources: jax.Array, implementation: Implementation | None
) -> Memory:
    pools, tree = jax.tree.flatten(memory)
    pools = copies.copy_slots(slots, sources, *pools, implementation=implementation)
    copied: Memory = jax.tree.unflatten(tree, pools)
    return copied


def copy(memory: Memory, to_and_from: jax.Array, implementation: Implementation | None) -> Memory:
    return _copied(memory, to_and_from[:1], to_and_from[1:], implementation)


def restart(progress: Progress, numbers: jax.Array, rules: Rules) -> Progress:
    """Has a slot begin to draw. `numbers` are it, a seed and a row."""
    slot, (seed, row) = numbers[:1].astype(jnp.int32), numbers[1:]
    restarted: Progress = with_rows(progress, slot, begin(row_keys(seed, row[None]), rules))
    return restarted


def restore(memory: Memory, slot: jax.Array, state: Any) -> Memory:
    return memory._replace(state=with_rows(memory.state, slot, state))


def snapshot(memory: Memory, slot: jax.Array) -> Any:
    return rows_of(memory.state, slot)


class Programs:
    """The functions above under `jit`.

    With shardings, for a `Memory` and for all else, results lie as the arguments did. Left to
    itself XLA may lay them out otherwise, and the next call would compile again.
    """

    def __init__(self, memory: Any = None, others: Any = None) -> None:
        def compiled(
            function: Any, results: Any, static: Any = (), donated: Any = (), **options: Any
        ) -> Any:
            return jax.jit(
                function,
                static_argnames=static,
                donate_argnames=donated,
                out_shardings=results,
                **options,
            )

        self.begin = compiled(begin, others)
        self.begin_again = compiled(begin_again, others, donated="progress", keep_unused=True)
        self._reader = functools.partial(compiled, read, memory, ("structure", "in_pool"), "memory")
        self._read_token = self._reader()
        self.draw = compiled(
            draw_into, others, ("method", "implementation"), ("spent", "progress"), keep_unused=True
        )
        self.alternatives = compiled(alternatives, others)
        self.copy = compiled(copy, memory, "implementation", "memory")
        self.restart = compiled(restart, others, donated="progress")
        self.restore = compiled(restore, memory, donated="memory")
        self.snapshot = compiled(snapshot, others)

    def read(self, size: int) -> Any:
        """The program for pieces of this many tokens."""
        return self._read_token if size == 1 else self._read_sequence

    @functools.cached_property
    def _read_sequence(self) -> Any:
        return self._reader(compiler_options=compiler_options())
