"""Packs `mask` and `reset` into the words that the WKV kernels read."""

import jax.numpy as jnp
from jax import Array, lax

TOKENS_PER_WORD = 16


def pack(mask: Array | None, reset: Array | None, batch: tuple[int, ...], heads: int) -> Array:
    """[..., T] bool -> [..., H, ceil(T / 16)] uint32, or [..., H, 0] if both are None.

    In word c, bit i says that token 16c + i is padding, and bit 16 + i that it has a reset. Each
    head gets a copy, so that the words are sharded like the other operands.
    """
    halves = []
    if mask is not None:
        halves.append(_bits(~mask))
    if reset is not None:
        halves.append(_bits(reset) << TOKENS_PER_WORD)
    words = sum(halves[1:], halves[0]) if halves else jnp.zeros((*batch, 0), jnp.uint32)
    return jnp.broadcast_to(words[..., None, :], (*batch, heads, words.shape[-1]))


def per_head(reset: Array | None, batch: tuple[int, ...], heads: int) -> Array:
    """A step's resets: [...] bool -> [..., H, 1] uint8, or [..., H, 0] for None."""
    if reset is None:
        return jnp.zeros((*batch, heads, 0), jnp.uint8)
    return jnp.broadcast_to(reset.astype(jnp.uint8)[..., None, None], (*batch, heads, 1))


def per_row(reset: Array | None) -> Array:
    """A pooled step's resets: [B] bool -> [B] uint8, or [0] for None."""
    return jnp.zeros(0, jnp.uint8) if reset is None else reset.astype(jnp.uint8)


def _bits(flags: Array) -> Array:
    *batch, time = flags.shape
    flags = jnp.pad(flags, [(0, 0)] * len(batch) + [(0, -time % TOKENS_PER_WORD)])
    bits = flags.reshape(*batch, flags.shape[-1] // TOKENS_PER_WORD, TOKENS_PER_WORD)
    position = lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return jnp.sum(bits.astype(jnp.uint32) << position, -1, dtype=jnp.uint32)
