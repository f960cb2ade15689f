"""WKV-7 as a scan over chunks of matrix products, for any decay.

Within a chunk, token s reaches a later token t through the decay between them. The usual
factoring, exp(g[t]) * exp(-g[s]) with g the running sum of w, overflows, and g loses weak steps
that follow a strong one. Here a chunk is built by merging blocks of 1, 2, 4... tokens, and a pair
is factored at the border between the two blocks that it joins. Both factors are then at most 1,
and no sum of w is ever subtracted from another.

Each token reads the old state with two queries, a and r, and writes with two keys, b and k. Its
values are u, which is what a read, and v. Arrays with 2L rows interleave them token by token.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops import _chunks
from jax_rwkv.ops._chunks import Schedule, Span, deal, lower_triangle
from jax_rwkv.ops._recurrence import or_empty


class _Block(NamedTuple):
    """L consecutive tokens, with all that can be known without the state."""

    queries: Array  # [2L, N], decayed from the block's start.
    keys: Array  # [2L, N], decayed to its end.
    scores: Array  # [2L, 2L]: each query with each key of an earlier token.
    inverse: Array  # [L, L]: (I - scores of a with b)^-1.
    log_decay: Array  # [1, N], over the whole block.


def sequence(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    state, schedule = or_empty(state, r, "THN"), schedule or _chunks.default_schedule()
    return _chunks.scan_spans(_run_span, (r, w, k, v, a, b), state, mask, reset, schedule)


def _run_span(state: Array, span: Span) -> tuple[Array, Array]:
    inputs, reset = span
    dtype = inputs[0].dtype
    precision = _chunks.precision_for(dtype)
    r, w, k, v, a, b = (x.astype(state.dtype) for x in inputs)
    health = None
    if reset is not None:
        (w, r, k, v, a, b), health = _chunks.quarantine(w, (r, k, v, a, b), reset)
        w, a = jnp.where(reset, -jnp.inf, w), jnp.where(reset, 0, a)

    # y reads the new state. Expanding that by one step lets r read the old one, as a does.
    y_own = jnp.sum(r * k, -1, keepdims=True) * v
    r = r * jnp.exp(w) + jnp.sum(r * b, -1, keepdims=True) * a
    block = _merge_tokens(jnp.stack([a, r], -2), jnp.stack([b, k], -2), w, precision)
    scores_b, scores_k = deal(block.scores, -1)
    reads_v = jnp.matmul(scores_k, v, precision=precision)
    chunks = (block._replace(scores=deal(scores_b, -2)[1]), reads_v, v)
    state, y = _chunks.scan_chunks(partial(_advance, precision), state, chunks, health)
    return state, (y + y_own).astype(dtype)


def _merge_tokens(queries: Array, keys: Array, w: Array, precision: lax.Precision) -> _Block:
    """Merges L blocks of one token, pair by pair, into one block."""
    dot = partial(jnp.matmul, precision=precision)
    w = w[..., None, :]
    one = jnp.ones_like(w[..., :1])
    blocks = _Block(queries, keys, jnp.broadcast_to(0 * one, (*w.shape[:-2], 2, 2)), one, w)
    while blocks.queries.shape[-3] > 1:
        early, late = map(_Block._make, zip(*(deal(x, -3) for x in blocks), strict=True))
        scores = dot(late.queries, early.keys.mT)
        scores_ab = deal(deal(scores, -1)[0], -2)[0]
        # Block recursion is stable on repeated keys, where repeated squaring is not.
        inverse = dot(late.inverse, dot(scores_ab, early.inverse))
        blocks = _Block(
            jnp.concatenate([early.queries, late.queries * jnp.exp(early.log_decay)], -2),
            jnp.concatenate([early.keys * jnp.exp(late.log_decay), late.keys], -2),
            lower_triangle(early.scores, scores, late.scores),
            lower_triangle(early.inverse, inverse, late.inverse),
            early.log_decay + late.log_decay,
        )
    return _Block._make(x.squeeze(-3) for x in blocks)


def _advance(
    precision: lax.Precision, state: Array, block: _Block, reads_v: Array, v: Array
) -> tuple[Array, Array]:
    """The serial part of a chunk. Of the block's scores, only those of r with b are left."""
    dot = partial(jnp.matmul, precision=precision)
    read_a, read_r = deal(dot(block.queries, state) + reads_v, -2)
    u = dot(block.inverse, read_a)
    y = read_r + dot(block.scores, u)
    values = jnp.stack([u, v], -2).reshape(block.keys.shape)
    state = jnp.exp(block.log_decay).mT * state + dot(block.keys.mT, values)
    return state, y
