"""The delta rule as a scan over chunks of matrix products, for any decay.

Each token reads the state with k and with q, and writes its error, v less what k read, under k.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rwkv.ops.delta_rule import reference
from jax_rwkv.ops.delta_rule._heads import for_each_head
from jax_rwkv.ops.recurrence import chunk_scan, chunk_scores, or_empty
from jax_rwkv.ops.recurrence.chunk_scan import Schedule, Span
from jax_rwkv.ops.recurrence.chunk_scores import Chunk, Products, constant


def by_chunks(
    q: Array,
    k: Array,
    v: Array,
    w: Array,
    beta: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
    *,
    scale: float,
    normalize: bool,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    state = or_empty(state, v, "THV", keys=k.shape[-1])
    run_span = partial(_run_span, schedule, v.dtype.itemsize, scale, normalize)
    return chunk_scan.scan_spans(run_span, (q, k, v, w, beta), state, mask, reset, schedule)


sequence = chunk_scan.by_platform(by_chunks, reference.sequence)


def _run_span(
    schedule: Schedule, itemsize: int, scale: float, normalize: bool, state: Array, span: Span
) -> tuple[Array, Array]:
    inputs, reset = span
    dtype, wide = inputs[0].dtype, state.dtype
    # Where keys repeat and beta nears 2, the sums over tokens cancel: bfloat16 would not do.
    exact = Products(wide, lax.Precision.HIGHEST)
    dot = Products(wide, lax.Precision.HIGH) if itemsize == 2 else exact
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
        queries = [x * jnp.exp(w) for x in (k, q)]  # Both read after their own token's decay.
        chunk, scores = chunk_scores.prepare(queries, [k], w, dot, at_once=schedule.levels_at_once)
    of_k, of_q = jnp.split(scores, 2, -2)
    of_q += chunk_scores.diagonal(jnp.sum(q * k, -1, keepdims=True), wide)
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

    scores = dot(queries, k, "ik,jk") * twice(jnp.where(earlier, between, 0))
    return Chunk(queries * twice(from_start), k * to_end, from_start[..., -1:, :]), scores


def _advance(
    dot: Products, state: Array, chunk: Chunk, solver: Array, q_scores: Array, v: Array
) -> tuple[Array, Array]:
    """The serial part of a chunk."""
    read_k, read_q = jnp.split(dot(chunk.queries, state), 2, -2)
    written = dot(solver, v - read_k)
    y = read_q + dot(q_scores, written)
    return chunk.decay * state + dot(chunk.keys, written, "ki,kj"), y
