"""WKV-6 and WKV-5 as a scan over chunks of matrix products, for any decay.

A chunk is built by merging blocks of 1, 2, 4... tokens, and the decay between two tokens is
factored at the border between the blocks that they join. Both factors are then at most 1, and no
sum of w is ever subtracted from another. So the gradient of a strong decay is as accurate as that
of a weak one, which matters because RWKV-6's chain rule multiplies it by w.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops import _chunks
from jax_rwkv.ops._chunks import Schedule, Span, deal, lower_triangle
from jax_rwkv.ops._recurrence import or_empty
from jax_rwkv.ops.wkv6.reference import per_token


class _Block(NamedTuple):
    """L consecutive tokens, with all that can be known without the state."""

    queries: Array  # [L, N], decayed from the block's start.
    keys: Array  # [L, N], decayed to its end.
    scores: Array  # [L, L]: each query with the earlier keys, and through u with its own.
    log_decay: Array  # [1, N], over the whole block.


def sequence(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    state, schedule = or_empty(state, r, "THN"), schedule or _chunks.default_schedule()
    inputs = (r, per_token(w, r), k, v)
    return _chunks.scan_spans(partial(_run_span, u), inputs, state, mask, reset, schedule)


def _run_span(u: Array, state: Array, span: Span) -> tuple[Array, Array]:
    inputs, reset = span
    dtype = inputs[0].dtype
    precision = _chunks.precision_for(dtype)
    r, w, k, v = (x.astype(state.dtype) for x in inputs)
    health = None
    if reset is not None:
        (w, r, k, v), health = _chunks.quarantine(w, (r, k, v), reset)
    own_score = jnp.sum(r * u[None, ..., None, :] * k, -1, keepdims=True)
    if reset is not None:
        w, r = jnp.where(reset, -jnp.inf, w), jnp.where(reset, 0, r)
    block = _merge(_Block._make(x[..., None, :] for x in (r, k, own_score, w)), precision)
    y_within = jnp.matmul(block.scores, v, precision=precision)
    state, y = _chunks.scan_chunks(partial(_advance, precision), state, (block, v), health)
    return state, (y + y_within).astype(dtype)


def _merge(blocks: _Block, precision: lax.Precision) -> _Block:
    """Merges L blocks of one token, pair by pair, into one block."""
    while blocks.queries.shape[-3] > 1:
        early, late = map(_Block._make, zip(*(deal(x, -3) for x in blocks), strict=True))
        scores = jnp.matmul(late.queries, early.keys.mT, precision=precision)
        blocks = _Block(
            jnp.concatenate([early.queries, late.queries * jnp.exp(early.log_decay)], -2),
            jnp.concatenate([early.keys * jnp.exp(late.log_decay), late.keys], -2),
            lower_triangle(early.scores, scores, late.scores),
            early.log_decay + late.log_decay,
        )
    return _Block._make(x.squeeze(-3) for x in blocks)


def _advance(
    precision: lax.Precision, state: Array, block: _Block, v: Array
) -> tuple[Array, Array]:
    """The serial part of a chunk: the new state, and what the queries read of the old one."""
    dot = partial(jnp.matmul, precision=precision)
    return jnp.exp(block.log_decay).mT * state + dot(block.keys.mT, v), dot(block.queries, state)
