"""WKV-7 as a scan over chunks of matrix products, for any decay.

Each token reads the old state with two queries, a and r, and writes with two keys, b and k. Its
values are u, which is what a read, and v.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import chunk_loop, chunk_scan, chunk_scores
from jax_rwkv.ops.recurrence.chunk_scan import Chunk, Span
from jax_rwkv.ops.recurrence.chunk_scores import Products
from jax_rwkv.ops.recurrence.chunk_spans import Schedule
from jax_rwkv.ops.wkv7 import reference


def _on_span(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    run_chunks = partial(_run_chunks, schedule)
    return chunk_scan.in_chunks(run_chunks, (r, w, k, v, a, b), state, mask, reset, schedule)


sequence = chunk_loop.Rule(_on_span, reference.sequence, lead=0)


def _run_chunks(schedule: Schedule, state: Array, span: Span) -> tuple[Array, Array]:
    (r, w, k, v, a, b), reset = span
    dtype, dot = r.dtype, chunk_scan.products_for(r.dtype)
    health = None
    if reset is not None:
        (w, r, k, v, a, b), health = chunk_scan.quarantine(w, (r, k, v, a, b), reset)
        a = jnp.where(reset, 0, a)
    chunk, scores = chunk_scan.prepare((a, r), (b, k), w, reset, dot, schedule, last_reads_own=True)
    of_a, of_r = jnp.split(scores, 2, -2)
    a_b, a_k = jnp.split(of_a, 2, -1)
    chunks = chunk, chunk_scores.inverse(a_b, dot), dot(a_k, v), of_r, v
    state, y = chunk_scan.scan_chunks(partial(_advance, dot), state, chunks, health)
    return state, y.astype(dtype)


def _advance(
    dot: Products,
    state: Array,
    chunk: Chunk,
    inverse: Array,
    a_within: Array,
    r_scores: Array,
    v: Array,
) -> tuple[Array, Array]:
    """The serial part of a chunk."""
    wide = state.dtype
    read_a, read_r = jnp.split(chunk.read(state, dot), 2, -2)
    u = dot(inverse, read_a + a_within.astype(wide))
    values = jnp.concatenate([u, v.astype(u.dtype)], -2)
    y = read_r + dot(r_scores, values).astype(wide)
    return chunk.write(state, values, dot), y
