"""The scan over the chunks of a span, and keeping NaN within its document."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.recurrence import chunk_halves, chunk_scores
from jax_rwkv.ops.recurrence._tokens import keep
from jax_rwkv.ops.recurrence.chunk_scores import Products
from jax_rwkv.ops.recurrence.chunk_spans import Schedule

Chunk = chunk_scores.Chunk | chunk_halves.Chunk
Span = tuple[list[Array], Array | None]  # Inputs and resets, each [chunks, ..., H, L, N].


def in_chunks(
    run_chunks: Callable[[Array, Span], tuple[Array, Array]],
    inputs: Sequence[Array],
    state: Array,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    """Runs `run_chunks(state, span) -> (state, y)` on a span of inputs, each [..., T, H, N].

    Padding reaches it as zeros.
    """
    time = inputs[0].ndim - 3

    def split(x: Array) -> Array:
        x = x.reshape(*x.shape[:time], schedule.span, schedule.chunk, *x.shape[-2:])
        return jnp.moveaxis(x, time, 0).swapaxes(-2, -3)

    resets = None if reset is None else split(reset[..., None, None])
    state, y = run_chunks(state, ([split(keep(mask, x)) for x in inputs], resets))
    return keep(
        mask, lax.collapse(jnp.moveaxis(y.swapaxes(-2, -3), 0, time), time, time + 2)
    ), state


def products_for(dtype: DTypeLike) -> Products:
    """Decayed keys need the range of bfloat16, so float16 gets TF32, or three passes on a TPU."""
    if dtype == jnp.bfloat16:
        return Products(dtype, lax.Precision.DEFAULT)
    precision = lax.Precision.HIGH if dtype == jnp.float16 else lax.Precision.HIGHEST
    return Products(state_dtype(dtype), precision)


def prepare(
    queries: Sequence[Array],
    keys: Sequence[Array],
    w: Array,
    reset: Array | None,
    dot: Products,
    schedule: Schedule,
    *,
    last_reads_own: bool,
) -> tuple[Chunk, Array]:
    """`chunk_scores.prepare`, or the same by halves where the products round anyway."""
    operands = tuple(queries), tuple(keys), w, reset
    if schedule.by_halves and dot.dtype == jnp.bfloat16 and schedule.chunk == chunk_halves.LENGTH:
        return chunk_halves.prepare(*operands, last_reads_own=last_reads_own)
    at_once = schedule.levels_at_once
    return chunk_scores.prepare(*operands, dot, last_reads_own=last_reads_own, at_once=at_once)


class Health(NamedTuple):
    """Two flags per token, [..., L, 1]."""

    spoiled: Array  # It is or follows a token that holds NaN or inf, in the same document.
    sees_state: Array  # The state on entry to the chunk reaches it.


def quarantine(w: Array, others: Sequence[Array], reset: Array) -> tuple[list[Array], Health]:
    """Zeroes tokens that hold NaN or inf, which a product would carry across documents."""
    sound = (w < jnp.inf).all(-1, keepdims=True)
    for x in others:
        sound &= jnp.isfinite(x).all(-1, keepdims=True)
    document = jnp.cumsum(reset, reset.ndim - 2, jnp.int32)
    last_spoiled = lax.cummax(jnp.where(sound, -1, document), reset.ndim - 2)
    inputs = [jnp.where(sound, x, 0) for x in (w, *others)]
    return inputs, Health(last_spoiled == document, document == 0)


def scan_chunks(
    advance: Callable[..., tuple[Array, Array]],
    state: Array,
    chunks: Sequence[object],
    health: Health | None,
) -> tuple[Array, Array]:
    """Runs `advance(state, *chunk) -> (state, y)` on each chunk, and puts back any NaN."""

    @jax.jit  # So that it is traced and differentiated once, not for each chunk.
    def guarded(state: Array, step: tuple[Sequence[object], Health | None]) -> tuple[Array, Array]:
        chunk, health = step
        if health is None:
            return advance(state, *chunk)
        broken = ~jnp.isfinite(state).all((-2, -1), keepdims=True)
        state, y = advance(jnp.where(broken, 0, state), *chunk)
        spoiled = health.spoiled | (broken & health.sees_state)
        poison = jnp.where(spoiled, jnp.nan, 0).astype(y.dtype)
        return state + poison[..., -1:, :], y + poison

    # Unrolled, since a scan would copy each slice.
    outputs = []
    leaves, structure = jax.tree.flatten((chunks, health))
    for step in zip(*map(jnp.unstack, leaves), strict=True):
        state, y = guarded(state, jax.tree.unflatten(structure, step))
        outputs.append(y)
    return state, jnp.stack(outputs)
