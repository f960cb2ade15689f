"""Padding, packing and the token shift, shared by every RWKV version."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rwkv.nn._inputs import broadcast_rows
from jax_rwkv.nn.common import channels


class BlockState(NamedTuple):
    """All that a block remembers, in float32."""

    time_shift: jax.Array  # [B, C]: the last real token's input to the time mix.
    wkv: jax.Array  # [B, H, N, N], indexed [key, value]; in RWKV-4, [B, 3, C].
    channel_shift: jax.Array  # [B, C]: likewise for the channel mix.


class TimeMixState(NamedTuple):
    """A time mix's part of a `BlockState`."""

    time_shift: jax.Array
    wkv: jax.Array


class Flags(NamedTuple):
    """A call's `mask` and `reset`, bool [B, T]. `reset` is False on padding."""

    mask: jax.Array | None
    reset: jax.Array | None

    @classmethod
    def for_rows(cls, mask: Any, reset: Any, rows: jax.Array) -> Self:
        mask, reset = jax.tree.map(lambda flags: broadcast_rows(flags, rows), (mask, reset))
        return cls(mask, reset if mask is None or reset is None else reset & mask)


def weigh_previous(x: jax.Array, previous: jax.Array, share: nnx.Param[jax.Array]) -> jax.Array:
    return x + (previous - x) * channels(share, x.dtype)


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
