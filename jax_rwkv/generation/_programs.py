"""The two compiled programs of generation. Both update a session's memory in place.

They take the model as its structure and its leaves: flattening it for each token is too slow.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rwkv.generation._sampling import Method, Rules, draw
from jax_rwkv.models import State

LONGEST_BURST = 64
FINISHED = -1  # In place of a token: the row has stopped.
NOT_FINITE = -2  # In place of a token: the row's logits held NaN or infinity.


class Memory(NamedTuple):
    """What a session keeps between calls."""

    state: State
    logits: jax.Array  # [B, V], for the next token.
    keys: jax.Array  # [B]: a row's draws do not depend on the other rows.


class Progress(NamedTuple):
    """What one call has generated."""

    counts: jax.Array  # float32 [B, V]
    running: jax.Array  # bool [B]


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="memory")
def prefill(
    structure: Any, leaves: list[Any], memory: Memory, tokens: jax.Array, lengths: jax.Array
) -> Memory:
    """Reads the first `lengths` [B] of `tokens` [B, T]."""
    model = structure.unflatten(leaves)
    positions = jnp.arange(tokens.shape[1])[None]
    features, state = model.features(tokens, memory.state, positions < lengths[:, None])
    last = jnp.take_along_axis(features, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
    logits = jnp.where(lengths[:, None] > 0, model.head(last)[:, 0], memory.logits)
    return Memory(state, logits, memory.keys)


@functools.partial(
    jax.jit, static_argnames=("structure", "method"), donate_argnames=("memory", "progress")
)
def decode(
    structure: Any,
    leaves: list[Any],
    memory: Memory,
    progress: Progress,
    count: jax.Array,
    method: Method,
    rules: Rules,
) -> tuple[Memory, Progress, jax.Array]:
    """Draws and reads up to `count` tokens a row. Gives them as [LONGEST_BURST, B]."""
    model = structure.unflatten(leaves)
    draw_rows = jax.vmap(functools.partial(draw, method=method, rules=rules))
    Carry = tuple[jax.Array, Memory, Progress, jax.Array]

    def unfinished(carry: Carry) -> jax.Array:
        step, _, progress, _ = carry
        return (step < count) & progress.running.any()

    def advance(carry: Carry) -> Carry:
        step, (state, logits, keys), (counts, running), drawn = carry
        next_keys, draw_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        tokens = draw_rows(logits, counts, draw_keys)
        finite = jnp.isfinite(logits).all(-1)
        drawn = drawn.at[step].set(
            jnp.where(running, jnp.where(finite, tokens, NOT_FINITE), FINISHED)
        )
        next_logits, state = model(tokens[:, None], state, running[:, None])
        logits = jnp.where(running[:, None], next_logits[:, 0], logits)
        counts += jax.nn.one_hot(tokens, counts.shape[1], dtype=counts.dtype)
        memory = Memory(state, logits, jnp.where(running, next_keys, keys))
        return step + 1, memory, Progress(counts, running & finite & ~rules.stops[tokens]), drawn

    drawn = jnp.full((LONGEST_BURST, len(memory.logits)), FINISHED, jnp.int32)
    _, memory, progress, drawn = jax.lax.while_loop(
        unfinished, advance, (jnp.int32(0), memory, progress, drawn)
    )
    return memory, progress, drawn
