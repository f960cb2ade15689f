"""The definition of WKV-6 and WKV-5. `w` is the log decay; any number of batch axes may lead."""

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import keep, or_empty, outer, read, scan_tokens


def step(
    r: Array, w: Array, k: Array, v: Array, u: Array, state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """One token: inputs [..., H, N], state [..., H, key, value]."""
    dtype = r.dtype
    r, w, k, v = (x.astype(state.dtype) for x in (r, w, k, v))
    if reset is not None:
        state = keep(~reset, state)
    y = read(state, r) + jnp.sum(r * u * k, -1, keepdims=True) * v
    return y.astype(dtype), jnp.exp(w)[..., None] * state + outer(k, v)


def sequence(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    u: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    """Token after token: inputs [..., T, H, N], but `u` and WKV-5's `w` [..., H, N]."""

    def advance(
        r: Array, w: Array, k: Array, v: Array, state: Array, reset: Array | None
    ) -> tuple[Array, Array]:
        return step(r, w, k, v, u, state, reset)

    inputs = (r, per_token(w, r), k, v)
    return scan_tokens(advance, inputs, or_empty(state, r, "THN"), mask, reset, time=r.ndim - 3)


def per_token(w: Array, r: Array) -> Array:
    """WKV-6's decay as it is, or WKV-5's repeated over time."""
    return w if w.ndim == r.ndim else jnp.broadcast_to(w[..., None, :, :], r.shape)
