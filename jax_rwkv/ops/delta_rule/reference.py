"""The definition of the delta rule. Any number of batch axes may lead.

The log decay `w` is [..., H, 1 or K] and `beta` is [..., H, 1].
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops.delta_rule._heads import for_each_head
from jax_rwkv.ops.recurrence import keep, or_empty, outer, read, scan_tokens

NORM_EPSILON = 1e-6


def step(
    q: Array,
    k: Array,
    v: Array,
    w: Array,
    beta: Array,
    state: Array,
    reset: Array | None,
    *,
    scale: float,
    normalize: bool,
) -> tuple[Array, Array]:
    """One token: q and k [..., G, K], v [..., H, V], state [..., H, K, V]."""
    dtype = v.dtype
    q, k, v, w, beta = (x.astype(state.dtype) for x in (q, k, v, w, beta))
    q, k = (for_each_head(unit(x) if normalize else x, v) for x in (q, k))
    if reset is not None:
        state = keep(~reset, state)
    state = jnp.exp(w)[..., None] * state
    state += outer(k, beta * (v - read(state, k)))
    return read(state, scale * q).astype(dtype), state


def sequence(
    q: Array,
    k: Array,
    v: Array,
    w: Array,
    beta: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    *,
    scale: float,
    normalize: bool,
) -> tuple[Array, Array]:
    """Token after token: the inputs have T in front of their heads, mask and reset are [..., T]."""
    state = or_empty(state, v, "THV", keys=k.shape[-1])
    one_token = partial(step, scale=scale, normalize=normalize)
    return scan_tokens(one_token, (q, k, v, w, beta), state, mask, reset, time=v.ndim - 3)


def unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + NORM_EPSILON)
