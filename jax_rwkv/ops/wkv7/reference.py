"""The definition of WKV-7. `w` is the log decay; any number of batch axes may lead."""

import jax.numpy as jnp
from jax import Array

from jax_rwkv.ops.recurrence import keep, or_empty, outer, read, scan_tokens


def step(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """One token: inputs [..., H, N], state [..., H, key, value]."""
    dtype = r.dtype
    r, w, k, v, a, b = (x.astype(state.dtype) for x in (r, w, k, v, a, b))
    if reset is not None:
        state = keep(~reset, state)
    state = jnp.exp(w)[..., None] * state + outer(b, read(state, a)) + outer(k, v)
    return read(state, r).astype(dtype), state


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
    state = or_empty(state, r, "THN")
    return scan_tokens(step, (r, w, k, v, a, b), state, mask, reset, time=r.ndim - 3)
