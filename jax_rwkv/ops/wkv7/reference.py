"""The definition of WKV-7. `w` is the log decay; any number of batch axes may lead."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops._recurrence import expand, keep, or_empty, step_in_pool


def step(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """One token: inputs [..., H, N], state [..., H, key, value]."""
    dtype = r.dtype
    r, w, k, v, a, b = (x.astype(state.dtype) for x in (r, w, k, v, a, b))
    if reset is not None:
        state = keep(~reset, state)
    state = jnp.exp(w)[..., None] * state + _outer(b, _read(state, a)) + _outer(k, v)
    return _read(state, r).astype(dtype), state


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

    @partial(jax.checkpoint, prevent_cse=False)
    def advance(
        state: Array, token: tuple[list[Array], Array | None, Array | None]
    ) -> tuple[Array, Array]:
        (r, w, k, v, a, b), real, reset = token
        y, after = step(r, w, k, v, a, b, state, reset)
        return after if real is None else jnp.where(expand(real, state), after, state), y

    state = or_empty(state, r, "THN")
    tokens = ([keep(mask, x).astype(state.dtype) for x in (r, w, k, v, a, b)], mask, reset)
    state, y = lax.scan(advance, state, jax.tree.map(lambda x: jnp.moveaxis(x, time, 0), tokens))
    return keep(mask, jnp.moveaxis(y, 0, time).astype(r.dtype)), state


def _read(state: Array, query: Array) -> Array:
    # Not a multiply and a sum: on a CPU, XLA miscompiles that when the state is a broadcast.
    return jnp.einsum("...kv,...k->...v", state, query, precision=lax.Precision.HIGHEST)


def _outer(key: Array, value: Array) -> Array:
    return key[..., :, None] * value[..., None, :]
