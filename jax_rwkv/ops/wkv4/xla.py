"""WKV-4 as a loop over spans of tokens, each an associative scan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops.recurrence import chunk_loop, expand, keep
from jax_rwkv.ops.recurrence.chunk_spans import Schedule
from jax_rwkv.ops.wkv4.reference import Sums, add, average, or_empty

# The exponent of padding: below an empty state's, so that it never wins or ties the maximum.
_NO_EXPONENT = -3e38


class _Stretch(NamedTuple):
    """What consecutive tokens do to the sums before them."""

    log_decay: Array
    sums: Sums  # What they add.
    has_reset: Array | None


def sequence(
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    entry = state = or_empty(state, k, "TC")
    if mask is not None:  # Leading padding would carry the NaN of an unused state into gradients.
        entry = jnp.where(expand(_is_read(mask, reset), state), state, or_empty(None, k, "TC"))
    y, final = _RULE(w, k, v, u, entry, mask, reset)
    return y, final if mask is None else jnp.where(expand(mask.any(-1), state), final, state)


def _is_read(mask: Array, reset: Array | None) -> Array:
    """Whether any token sees the initial state."""
    return (mask if reset is None else mask & (jnp.cumsum(reset, -1) == 0)).any(-1)


def _on_span(
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array,
    mask: Array | None,
    reset: Array | None,
    _: Schedule,
) -> tuple[Array, Array]:
    """An associative scan's cost per token does not grow with its length, so it takes them all."""
    dtype, w, u = k.dtype, w[..., None, :], u[..., None, :]
    real = jnp.ones_like(k[..., :1], bool) if mask is None else mask[..., None]
    reset = None if reset is None else reset[..., None]
    k, v = (keep(mask, x).astype(state.dtype) for x in (k, v))
    exponent = jnp.where(real, jnp.maximum(k, _NO_EXPONENT), _NO_EXPONENT)
    weight = jnp.where(real, jnp.ones_like(v), 0)
    tokens = _Stretch(jnp.where(real, w, 0), Sums(v, weight, exponent), reset)
    entry = Sums(*jnp.split(state, 3, -2))
    stretches = lax.associative_scan(_join, tokens, axis=k.ndim - 2)
    after = _apply(entry, lax.optimization_barrier(stretches))  # Or each use repeats the scan.
    before = Sums._make(
        jnp.concatenate([first, rest[..., :-1, :]], -2)
        for first, rest in zip(entry, after, strict=True)
    )
    y = average(before.emptied(reset), k, v, u)
    return keep(mask, y.astype(dtype)), jnp.concatenate([x[..., -1:, :] for x in after], -2)


_RULE = chunk_loop.Rule(_on_span, None, lead=1, token_rank=1)


def _apply(sums: Sums, stretch: _Stretch) -> Sums:
    return add(sums.emptied(stretch.has_reset), stretch.log_decay, stretch.sums)


def _join(early: _Stretch, late: _Stretch) -> _Stretch:
    has_reset = jax.tree.map(jnp.logical_or, early.has_reset, late.has_reset)
    return _Stretch(early.log_decay + late.log_decay, _apply(early.sums, late), has_reset)
