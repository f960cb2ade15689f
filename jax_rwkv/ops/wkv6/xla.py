"""WKV-6 and WKV-5 as a scan over chunks of matrix products, for any decay."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import chunk_loop, chunk_scan, chunk_scores
from jax_rwkv.ops.recurrence.chunk_scan import Chunk, Span
from jax_rwkv.ops.recurrence.chunk_scores import Products
from jax_rwkv.ops.recurrence.chunk_spans import Schedule
from jax_rwkv.ops.wkv6 import reference


def _on_span(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    inputs = (r, reference.per_token(w, r), k, v)
    return chunk_scan.in_chunks(
        partial(_run_chunks, schedule, u), inputs, state, mask, reset, schedule
    )


sequence = chunk_loop.Rule(_on_span, reference.sequence, lead=0)


def _run_chunks(schedule: Schedule, u: Array, state: Array, span: Span) -> tuple[Array, Array]:
    (r, w, k, v), reset = span
    wide, dot = state.dtype, chunk_scan.products_for(r.dtype)
    health = None
    if reset is not None:
        (w, r, k, v), health = chunk_scan.quarantine(w, (r, k, v), reset)
    own = jnp.sum(r.astype(wide) * u[None, ..., None, :] * k.astype(wide), -1, keepdims=True)
    reader = r if reset is None else jnp.where(reset, 0, r)
    chunk, scores = chunk_scan.prepare([reader], [k], w, reset, dot, schedule, last_reads_own=False)
    y_within = dot(scores + chunk_scores.diagonal(own, dot.dtype), v)
    state, y = chunk_scan.scan_chunks(partial(_advance, dot), state, (chunk, v), health)
    return state, (y + y_within.astype(wide)).astype(r.dtype)


def _advance(dot: Products, state: Array, chunk: Chunk, v: Array) -> tuple[Array, Array]:
    """The serial part of a chunk: the new state, and what the queries read of the old one."""
    return chunk.write(state, v, dot), chunk.read(state, dot)
