"""Padding, packing and the token shift, shared by every RWKV version."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rwkv.nn._numerics import channels
from jax_rwkv.nn.arguments import broadcast_rows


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
