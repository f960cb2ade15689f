"""The definition of WKV-7. `w` is the log decay; any number of batch axes may lead."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops._recurrence import expand, keep, or_empty, step_in_pool


def step(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """One token: inputs [..., H, N], state [..., H, key, value]."""
    dtype = r.dtype
    r, w, k, a, b = (x.astype(state.dtype)[..., :, None] for x in (r, w, k, a, b))
    v = v.astype(state.dtype)[..., None, :]
    if reset is not None:
        state = keep(~reset, state)
    state = jnp.exp(w) * state + b * jnp.sum(a * state, axis=-2, keepdims=True) + k * v
    return jnp.sum(r * state, axis=-2).astype(dtype), state


def step_pooled(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    pool: Array,
    reset: Array | None,
    slots: Array,
) -> tuple[Array, Array]:
    """One token: inputs [B, H, N], pool [P, H, key, value]."""

    def step_rows(inputs: Sequence[Array], state: Array) -> tuple[Array, Array]:
        r, w, k, v, a, b = inputs
        return step(r, w, k, v, a, b, state, reset)

    return step_in_pool(step_rows, (r, w, k, v, a, b), pool, slots)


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
) -> tuple[Array, Array]:
    """Token after token: inputs [..., T, H, N], mask and reset [..., T]."""
    time = r.ndim - 3

    def advance(
        state: Array, token: tuple[list[Array], Array | None, Array | None]
    ) -> tuple[Array, Array]:
        (r, w, k, v, a, b), real, reset = token
        y, after = step(r, w, k, v, a, b, state, reset)
        return after if real is None else jnp.where(expand(real, state), after, state), y

    tokens = ([keep(mask, x) for x in (r, w, k, v, a, b)], mask, reset)
    state = or_empty(state, r, "THN")
    state, y = lax.scan(advance, state, jax.tree.map(lambda x: jnp.moveaxis(x, time, 0), tokens))
    return keep(mask, jnp.moveaxis(y, 0, time)), state
