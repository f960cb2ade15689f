"""WKV-6 and WKV-5 as a scan over chunks of matrix products, for any decay."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import chunk_scan, chunk_scores, or_empty
from jax_rwkv.ops.recurrence.chunk_scan import Schedule, Span
from jax_rwkv.ops.recurrence.chunk_scores import Chunk, Products
from jax_rwkv.ops.wkv6 import reference


def by_chunks(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    state = or_empty(state, r, "THN")
    inputs = (r, reference.per_token(w, r), k, v)
    return chunk_scan.scan_spans(
        partial(_run_span, schedule, u), inputs, state, mask, reset, schedule
    )


sequence = chunk_scan.by_platform(by_chunks, reference.sequence)


def _run_span(schedule: Schedule, u: Array, state: Array, span: Span) -> tuple[Array, Array]:
    (r, w, k, v), reset = span
    wide, dot = state.dtype, chunk_scan.products_for(r.dtype)
    health = None
    if reset is not None:
        (w, r, k, v), health = chunk_scan.quarantine(w, (r, k, v), reset)
    own = jnp.sum(r.astype(wide) * u[None, ..., None, :] * k.astype(wide), -1, keepdims=True)
    if reset is not None:
        w, r = jnp.where(reset, -jnp.inf, w), jnp.where(reset, 0, r)
    chunk, scores = chunk_scores.prepare([r], [k], w, dot, at_once=schedule.levels_at_once)
    y_within = dot(scores + chunk_scores.diagonal(own, dot.dtype), v)
    state, y = chunk_scan.scan_chunks(partial(_advance, dot), state, (chunk, v), health)
    return state, (y + y_within.astype(wide)).astype(r.dtype)


def _advance(dot: Products, state: Array, chunk: Chunk, v: Array) -> tuple[Array, Array]:
    """The serial part of a chunk: the new state, and what the queries read of the old one."""
    y = dot(chunk.queries, state).astype(state.dtype)
    return chunk.decay * state + dot(chunk.keys, v, "ki,kj", state.dtype), y
