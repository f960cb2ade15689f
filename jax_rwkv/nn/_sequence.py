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
    slots: jax.Array | None = None  # int32 [B], if the state is a pool; -1 for an idle row.

    @classmethod
    def for_rows(cls, mask: Any, reset: Any, rows: jax.Array) -> Self:
        mask, reset = jax.tree.map(lambda flags: broadcast_rows(flags, rows), (mask, reset))
        return cls(mask, reset if mask is None or reset is None else reset & mask)

    def in_pool(self, slots: jax.Array, pool_size: int, rows: jax.Array) -> Self:
        """Makes an idle row all padding, and a row that is all padding idle."""
        active = broadcast_rows((slots >= 0) & (slots < pool_size), rows)
        mask = jnp.broadcast_to(active[:, None], rows.shape[:2])
        mask = mask if self.mask is None else mask & self.mask
        flags = self.for_rows(mask, self.reset, rows)
        return flags._replace(slots=jnp.where(mask.any(1), slots, -1))


def weigh_previous(x: jax.Array, previous: jax.Array, share: nnx.Param[jax.Array]) -> jax.Array:
    return x + (previous - x) * channels(share, x.dtype)


def zero_padding(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    return x if mask is None else jnp.where(mask[..., None], x, 0)
