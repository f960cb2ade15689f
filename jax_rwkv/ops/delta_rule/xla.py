"""The delta rule as a scan over chunks of matrix products, for any decay.

Each token reads the state with k and with q, and writes its error, v less what k read, under k.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rwkv.ops.delta_rule import reference
from jax_rwkv.ops.delta_rule._heads import for_each_head
from jax_rwkv.ops.recurrence import chunk_loop, chunk_scan, chunk_scores
from jax_rwkv.ops.recurrence.chunk_scan import Span
from jax_rwkv.ops.recurrence.chunk_scores import Chunk, Products, constant
from jax_rwkv.ops.recurrence.chunk_spans import Schedule


def _on_span(
    q: Array,
    k: Array,
    v: Array,
    w: Array,
    beta: Array,
    state: Array,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
    *,
    scale: float,
    normalize: bool,
) -> tuple[Array, Array]:
    run_chunks = partial(_run_chunks, schedule, scale, normalize)
    return chunk_scan.in_chunks(run_chunks, (q, k, v, w, beta), state, mask, reset, schedule)


sequence = chunk_loop.Rule(_on_span, reference.sequence, lead=2)


def _run_chunks(
    schedule: Schedule, scale: float, normalize: bool, state: Array, span: Span
) -> tuple[Array, Array]:
    inputs, reset = span
    dtype, wide = inputs[0].dtype, state.dtype
    # Where keys repeat and beta nears 2, the sums over tokens cancel: bfloat16 would not do.
    exact = Products(wide, lax.Precision.HIGHEST)
    dot = Products(wide, lax.Precision.HIGH) if dtype.itemsize == 2 else exact
    q, k, v, w, beta = (x.astype(wide) for x in inputs)
    q, k = (for_each_head(x, v, axis=-3) for x in (q, k))
    health = None
    if reset is not None:
        (w, q, k, v, beta), health = chunk_scan.quarantine(w, (q, k, v, beta), reset)
        w = jnp.where(reset, -jnp.inf, w)
    if normalize:
        q, k = reference.unit(q), reference.unit(k)
    q *= scale

    if w.shape[-1] == 1:
        chunk, scores = _prepare_by_head(q, k, w, dot)
    else:
        queries = k * jnp.exp(w), q  # k reads after its token's decay too, but before its write.
        chunk, scores = chunk_scores.prepare(
            queries, [k], w, None, dot, last_reads_own=True, at_once=schedule.levels_at_once
        )
    of_k, of_q = jnp.split(scores, 2, -2)
    solver = chunk_scores.inverse(-beta * of_k, exact) * beta.mT
    state, y = chunk_scan.scan_chunks(
        partial(_advance, dot), state, (chunk, solver, of_q, v), health
    )
    return state, y.astype(dtype)


def _prepare_by_head(q: Array, k: Array, w: Array, dot: Products) -> tuple[Chunk, Array]:
    """As `chunk_scores.prepare`, but one decay for all channels can follow the product."""
    earlier = constant(np.tri(w.shape[-2], k=-1, dtype=bool), w)
    w = jnp.maximum(w, chunk_scores.VANISHING_LOG_DECAY)
    between = jnp.exp(jnp.cumsum(jnp.where(earlier, w, 0), w.ndim - 2))
    from_start, to_end = jnp.exp(jnp.cumsum(w, w.ndim - 2)), between[..., -1:, :].mT
    queries = jnp.concatenate([k, q], -2)

    def twice(x: Array) -> Array:
        return jnp.concatenate([x, x], -2)

    reaches = np.concatenate([np.tri(w.shape[-2], k=own, dtype=bool) for own in (-1, 0)])
    scores = dot(queries, k, "ik,jk") * jnp.where(constant(reaches, w), twice(between), 0)
    return Chunk(queries * twice(from_start), k * to_end, from_start[..., -1:, :]), scores


def _advance(
    dot: Products, state: Array, chunk: Chunk, solver: Array, q_scores: Array, v: Array
) -> tuple[Array, Array]:
    """The serial part of a chunk."""
    read_k, read_q = jnp.split(chunk.read(state, dot), 2, -2)
    written = dot(solver, v - read_k)
    y = read_q + dot(q_scores, written)
    return chunk.write(state, written, dot), y
