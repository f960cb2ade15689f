"""WKV-7 as a scan over chunks of matrix products, for any decay.

Each token reads the old state with two queries, a and r, and writes with two keys, b and k. Its
values are u, which is what a read, and v.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import chunk_scan, chunk_scores, or_empty
from jax_rwkv.ops.recurrence.chunk_scan import Schedule, Span
from jax_rwkv.ops.recurrence.chunk_scores import Chunk, Products
from jax_rwkv.ops.wkv7 import reference


def by_chunks(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    state = or_empty(state, r, "THN")
    run_span = partial(_run_span, schedule)
    return chunk_scan.scan_spans(run_span, (r, w, k, v, a, b), state, mask, reset, schedule)


sequence = chunk_scan.by_platform(by_chunks, reference.sequence)


def _run_span(schedule: Schedule, state: Array, span: Span) -> tuple[Array, Array]:
    (r, w, k, v, a, b), reset = span
    dtype, wide, dot = r.dtype, state.dtype, chunk_scan.products_for(r.dtype)
    health = None
    if reset is not None:
        (w, r, k, v, a, b), health = chunk_scan.quarantine(w, (r, k, v, a, b), reset)
        w, a = jnp.where(reset, -jnp.inf, w), jnp.where(reset, 0, a)

    # r reads the new state: the old one after this token's decay, and this token's own keys.
    r, k, b = (x.astype(wide) for x in (r, k, b))
    queries = a, r * jnp.exp(w.astype(wide))
    own = [chunk_scores.diagonal(jnp.sum(r * key, -1, keepdims=True), dot.dtype) for key in (b, k)]
    chunk, scores = chunk_scores.prepare(queries, (b, k), w, dot, at_once=schedule.levels_at_once)

    of_a, of_r = jnp.split(scores, 2, -2)
    a_b, a_k = jnp.split(of_a, 2, -1)
    chunks = chunk, chunk_scores.inverse(a_b, dot), a_k, of_r + jnp.concatenate(own, -1), v
    state, y = chunk_scan.scan_chunks(partial(_advance, dot), state, chunks, health)
    return state, y.astype(dtype)


def _advance(
    dot: Products, state: Array, chunk: Chunk, inverse: Array, a_k: Array, r_scores: Array, v: Array
) -> tuple[Array, Array]:
    """The serial part of a chunk."""
    wide = state.dtype
    read_a, read_r = jnp.split(dot(chunk.queries, state).astype(wide), 2, -2)
    u = dot(inverse, read_a + dot(a_k, v).astype(wide))
    values = jnp.concatenate([u, v.astype(u.dtype)], -2)
    y = read_r + dot(r_scores, values).astype(wide)
    return chunk.decay * state + dot(chunk.keys, values, "ki,kj", wide), y
