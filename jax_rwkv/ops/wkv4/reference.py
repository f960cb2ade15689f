"""The definition of WKV-4. `w` is the log decay; any number of batch axes may lead.

A state (p, q, m) stands for the sums p e^m and q e^m. The order of the additions in each exponent
matters: with m in the hundreds, m + w would round a weak decay away, at every step alike.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv._binding import Placement
from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.recurrence import expand, scan_tokens

EMPTY_EXPONENT = -1e38


class Sums(NamedTuple):
    p: Array  # Of weighted values.
    q: Array  # Of weights.
    m: Array

    def emptied(self, flags: Array | None) -> "Sums":
        """Empty where `flags` is True, whatever was there."""
        if flags is None:
            return self
        empty = (0, 0, EMPTY_EXPONENT)
        return Sums._make(jnp.where(flags, e, x) for e, x in zip(empty, self, strict=True))


def average(sums: Sums, k: Array, v: Array, u: Array) -> Array:
    """A token's output, from the sums before it."""
    top = lax.stop_gradient(jnp.maximum(sums.m, k + u))  # It cancels in the quotient.
    old, new = jnp.exp(sums.m - top), jnp.exp((k - top) + u)
    return (old * sums.p + new * v) / (old * sums.q + new)


def add(early: Sums, w: Array, late: Sums) -> Sums:
    """e^w early + late."""
    m = jnp.maximum(early.m + w, late.m)
    old, new = jnp.exp((early.m - m) + w), jnp.exp(late.m - m)
    return Sums(old * early.p + new * late.p, old * early.q + new * late.q, m)


def step(
    w: Array, k: Array, v: Array, u: Array, state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """One token: inputs [..., C], state [..., 3, C]."""
    dtype = k.dtype
    k, v = k.astype(state.dtype), v.astype(state.dtype)
    sums = Sums(*jnp.unstack(state, axis=-2)).emptied(None if reset is None else expand(reset, k))
    after = add(sums, w, Sums(v, jnp.ones_like(v), k))
    return average(sums, k, v, u).astype(dtype), jnp.stack(after, -2)


def sequence(
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    """Token after token: `k` and `v` [..., T, C], `w` and `u` [..., C], flags [..., T]."""

    def advance(k: Array, v: Array, state: Array, reset: Array | None) -> tuple[Array, Array]:
        return step(w, k, v, u, state, reset)

    return scan_tokens(advance, (k, v), or_empty(state, k, "TC"), mask, reset, time=k.ndim - 2)


def or_empty(state: Array | None, k: Array, axes: str) -> Array:
    """`state`, or the empty state for keys whose `axes` end in C."""
    if state is not None:
        return state
    placement = Placement(jax.typeof(k), axes)
    return empty_of_zeros(placement.zeros("3C", (3, k.shape[-1]), state_dtype(k.dtype)))


def empty_of_zeros(zeros: Array) -> Array:
    p, q, exponent = jnp.unstack(zeros, axis=-2)
    return jnp.stack([p, q, exponent + EMPTY_EXPONENT], -2)
