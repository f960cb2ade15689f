"""WKV-4 as a scan over chunks, each an associative scan. Only the chunks' states are kept."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops.recurrence import chunk_scan, expand
from jax_rwkv.ops.recurrence.chunk_scan import Schedule, Span
from jax_rwkv.ops.wkv4.reference import Sums, add, average, or_empty

# The exponent of padding: below an empty state's, so that it never wins or ties the maximum.
_NO_EXPONENT = -3e38


class _Stretch(NamedTuple):
    """What consecutive tokens do to the sums before them."""

    log_decay: Array
    sums: Sums  # What they add.
    has_reset: Array | None


def by_chunks(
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
    # An associative scan's cost per token does not grow with the chunk, so a span is one chunk.
    schedule = schedule._replace(chunk=schedule.chunk * schedule.span, span=1)
    entry = state = or_empty(state, k, "TC")
    if mask is not None:  # Leading padding would carry the NaN of an unused state into gradients.
        entry = jnp.where(expand(_is_read(mask, reset), state), state, or_empty(None, k, "TC"))
    ones = jnp.ones((*k.shape[:-1], 1), k.dtype)  # They become 0 on padding.
    inputs = [x[..., None, :] for x in (k, v, ones)]  # One head of size C.
    run_chunk = partial(_run_chunk, w[..., None, None, :], u[..., None, None, :])
    y, final = chunk_scan.scan_spans(
        run_chunk, inputs, entry[..., None, :, :], mask, reset, schedule
    )
    y, final = y.squeeze(-2), final.squeeze(-3)
    return y, final if mask is None else jnp.where(expand(mask.any(-1), state), final, state)


sequence = chunk_scan.by_platform(by_chunks)


def _is_read(mask: Array, reset: Array | None) -> Array:
    """Whether any token sees the initial state."""
    return (mask if reset is None else mask & (jnp.cumsum(reset, -1) == 0)).any(-1)


def _run_chunk(w: Array, u: Array, state: Array, span: Span) -> tuple[Array, Array]:
    (k, v, ones), reset = jax.tree.map(lambda x: x[0], span)
    dtype, real = k.dtype, ones > 0
    k, v = k.astype(state.dtype), v.astype(state.dtype)
    exponent = jnp.where(real, jnp.maximum(k, _NO_EXPONENT), _NO_EXPONENT)
    weight = jnp.where(real, jnp.ones_like(v), 0)
    tokens = _Stretch(jnp.where(real, w, 0), Sums(v, weight, exponent), reset)
    entry = Sums(*jnp.split(state, 3, -2))
    after = _apply(entry, lax.associative_scan(_join, tokens, axis=k.ndim - 2))
    before = Sums._make(
        jnp.concatenate([first, rest[..., :-1, :]], -2)
        for first, rest in zip(entry, after, strict=True)
    )
    y = average(before.emptied(reset), k, v, u)
    return jnp.concatenate([x[..., -1:, :] for x in after], -2), y.astype(dtype)[None]


def _apply(sums: Sums, stretch: _Stretch) -> Sums:
    return add(sums.emptied(stretch.has_reset), stretch.log_decay, stretch.sums)


def _join(early: _Stretch, late: _Stretch) -> _Stretch:
    has_reset = jax.tree.map(jnp.logical_or, early.has_reset, late.has_reset)
    return _Stretch(early.log_decay + late.log_decay, _apply(early.sums, late), has_reset)
