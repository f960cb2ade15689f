"""The compiled programs of generation. They update what they are given in place.

With `slots`, their arrays are pools of which row i uses `slots[i]`; with None, each row has its
own. Drawing and reading are two programs: the host gets a token while the model is still reading
it, and has that long to queue the next step. Nor does a new kind of sampling compile the model.
A loop on the device would be slower: XLA waits for each turn before it launches the next.

A step allocates nothing that outlasts it: when an array moves, XLA records its CUDA graph again.
"""

import inspect
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv.generation import _draw, _model
from jax_rwkv.generation._model import Structure
from jax_rwkv.generation._sampling import Method, Rules
from jax_rwkv.models import Network
from jax_rwkv.ops.recurrence import PoolRows

MOST_ALTERNATIVES = 20
FINISHED = -1  # In place of a token: the row has stopped.
NOT_FINITE = -2  # In place of a token: the row's logits held NaN or infinity.

Tree = TypeVar("Tree")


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
    # Arguments for `read`, ready made, since any operation between programs is a dispatch.
    ids: jax.Array  # [B, 1]
    lengths: jax.Array  # 1 where there is a token.
    lengths_without_stops: jax.Array


def _rows(pools: Tree, slots: jax.Array | None) -> Tree:
    return pools if slots is None else jax.tree.map(PoolRows(slots).read, pools)


def _with_rows(pools: Tree, slots: jax.Array | None, rows: Tree) -> Tree:
    return rows if slots is None else jax.tree.map(PoolRows(slots).write, pools, rows)


def row_keys(seed: Any, rows: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows))


def begin(keys: jax.Array, rules: Rules) -> Progress:
    """Rows that have drawn nothing yet, all with the same rules."""
    rules = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(keys), *x.shape)), rules)
    counts = jnp.zeros(rules.banned.shape, jnp.float32)
    return Progress(keys, counts, jnp.ones(len(keys), bool), rules)


def _features(
    model: Network, tokens: jax.Array, state: Any, mask: jax.Array, slots: jax.Array | None
) -> tuple[jax.Array, Any]:
    if slots is not None and "slots" in inspect.signature(model.features).parameters:
        return model.features(tokens, state, mask, slots=slots)  # type: ignore[call-arg]
    x, rows = model.features(tokens, _rows(state, slots), mask)
    return x, _with_rows(state, slots, rows)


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
        x = jnp.take_along_axis(x, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
    logits = _model.logits_of(model, x)[:, 0]
    if slots is None:
        return Memory(state, jnp.where(lengths[:, None] > 0, logits, memory.logits))
    return Memory(state, _with_rows(memory.logits, jnp.where(lengths > 0, slots, -1), logits))


def draw(
    logits: jax.Array, progress: Progress, slots: jax.Array | None, method: Method
) -> tuple[Progress, Drawn]:
    """Draws a token for each row that is running."""
    batch = len(logits if slots is None else slots)

    def one_row(logits: jax.Array, row: Progress) -> tuple[tuple[jax.Array, ...], Drawn]:
        next_key, key = jax.random.split(jax.random.wrap_key_data(row.keys))
        token = _draw.draw(logits, row.counts, key, method, row.rules, batch)
        finite = jnp.isfinite(logits).all()
        drew = row.running & finite
        running = drew & ~row.rules.stops[token]
        keys = jnp.where(row.running, jax.random.key_data(next_key), row.keys)
        return (keys, _draw.count(row.counts, token, row.rules), running), Drawn(
            jnp.where(drew, token, jnp.where(row.running, NOT_FINITE, FINISHED)),
            _draw.log_probability(logits, token),
            token[None],
            drew.astype(jnp.int32),
            running.astype(jnp.int32),
        )

    logits, rows = _rows((logits, progress), slots)
    if slots is not None:
        logits, counts, banned = _draw.stored((logits, rows.counts, rows.rules.banned))
        rows = rows._replace(counts=counts, rules=rows.rules._replace(banned=banned))
    changed, drawn = jax.vmap(one_row)(logits, rows)
    keys, counts, running = _with_rows(progress[:3], slots, changed)
    return Progress(keys, counts, running, progress.rules), drawn


def draw_into(
    spent: Drawn, logits: jax.Array, progress: Progress, slots: jax.Array | None, method: Method
) -> tuple[Progress, Drawn]:
    """`draw`, in the buffers of an earlier result."""
    return draw(logits, progress, slots, method)


def nothing_drawn(rows: int) -> Drawn:
    ints = np.zeros(rows, np.int32)
    return Drawn(ints, np.zeros(rows, np.float32), ints[:, None], ints, ints)  # type: ignore[arg-type]


def read(
    structure: Structure,
    leaves: list[Any],
    memory: Memory,
    tokens: jax.Array,
    lengths: jax.Array,
    slots: jax.Array | None,
) -> Memory:
    return advance(structure.model(leaves), memory, tokens, lengths, slots)


def alternatives(logits: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda row: _draw.likeliest(row, MOST_ALTERNATIVES))(_rows(logits, slots))


def copy(memory: Memory, to_and_from: jax.Array) -> Memory:
    return _with_rows(memory, to_and_from[:1], _rows(memory, to_and_from[1:]))


def occupy(
    memory: Memory, progress: Progress, numbers: jax.Array, rules: Rules
) -> tuple[Memory, Progress]:
    """Overwrites all that a slot held. `numbers` are it, the slot to copy, a seed and a row."""
    slots, (seed, row) = numbers[:2].astype(jnp.int32), numbers[2:]
    fresh = begin(row_keys(seed, row[None]), rules)
    return copy(memory, slots), _with_rows(progress, slots[:1], fresh)


def restore(memory: Memory, slot: jax.Array, state: Any) -> Memory:
    return memory._replace(state=_with_rows(memory.state, slot, state))


def snapshot(memory: Memory, slot: jax.Array) -> Any:
    return _rows(memory.state, slot)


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
        self.read = compiled(read, memory, "structure", "memory")
        self.draw = compiled(draw_into, others, "method", ("spent", "progress"), keep_unused=True)
        self.alternatives = compiled(alternatives, others)
        self.copy = compiled(copy, memory, donated="memory")
        self.occupy = compiled(occupy, (memory, others), donated=("memory", "progress"))
        self.restore = compiled(restore, memory, donated="memory")
        self.snapshot = compiled(snapshot, others)
