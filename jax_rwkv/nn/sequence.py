"""Padding, packing and the token shift, shared by every RWKV version."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class BlockState(NamedTuple):
    """All that a block remembers, in float32."""

    time_shift: jax.Array  # [B, C]: the last real token's input to the time mix.
    wkv: jax.Array  # [B, H, N, N], indexed [key, value].
    channel_shift: jax.Array  # [B, C]: likewise for the channel mix.


def zero_padding(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    return x if mask is None else jnp.where(mask[..., None], x, 0)


def token_shift(
    x: jax.Array, carried: jax.Array, mask: jax.Array | None, reset: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Gives each token of `x` [B, T, C] the real token before it, or zero after a reset.

    `carried` [B, C] stands before the first token. Also returns what to carry to the next call.
    """
    history = jnp.concatenate([carried[:, None].astype(x.dtype), x], axis=1)
    if mask is not None:
        # Fill each pad with the latest real token, so that a shift by one skips the padding.
        real = jnp.pad(mask, ((0, 0), (1, 0)))
        latest = jax.lax.cummax(jnp.where(real, jnp.arange(real.shape[1])[None], 0), axis=1)
        history = jnp.take_along_axis(history, latest[..., None], axis=1, mode="promise_in_bounds")
    previous = zero_padding(history[:, :-1], mask)
    if reset is not None:
        previous = jnp.where(reset[..., None], 0, previous)
    return previous, history[:, -1].astype(jnp.float32)
