"""Hands one token's way through RWKV-7's blocks to the decoding kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rwkv.nn._linear import QuantizedLinear, is_dense
from jax_rwkv.nn._sequence import BlockState, Flags
from jax_rwkv.ops.rwkv7_decode import BlockWeights, Decoder


def decode(
    blocks: Sequence[Any], x: jax.Array, states: Sequence[BlockState], flags: Flags
) -> tuple[jax.Array, tuple[BlockState, ...]] | None:
    """For float32 `x` [B, 1, C]. None if the kernels do not take such a call."""
    slots = flags.slots
    if slots is None:  # The states are a pool of their own.
        slots = jnp.arange(x.shape[0], dtype=jnp.int32)
        slots = slots if flags.mask is None else jnp.where(flags.mask[:, 0], slots, -1)
    reset = None if flags.reset is None else flags.reset[:, 0]
    result = _decoder(list(blocks), x[:, 0], states, slots, reset, blocks[0].implementation)
    if result is None:
        return None
    return result[0][:, None], tuple(BlockState(*state) for state in result[1])


def _weights_of(block: Any) -> BlockWeights | None:
    def values(owner: nnx.Module, names: str) -> list[jax.Array]:
        return [getattr(owner, name).get_value() for name in names.split()]

    att, ffn = block.att, block.ffn
    layers = att.receptance, att.key, att.value, att.output, ffn.key, ffn.value
    if block.numerics.dtype != att.w0.dtype or not all(map(_is_plain, layers)):
        return None
    return BlockWeights(
        values(block.ln1, "scale bias") + values(att, "x_r x_k x_v x_w x_a x_g"),
        values(att, "w0 a0 v0 k_k k_a r_k") + values(att.ln_x, "scale bias"),
        values(block.ln2, "scale bias") + values(ffn, "x_k"),
        values(att, "w1 w2 a1 a2 g1 g2 v1 v2"),
        [x.matrix() if isinstance(x, QuantizedLinear) else x.kernel.get_value() for x in layers],
    )


def _is_plain(layer: Any) -> bool:
    return type(layer) is QuantizedLinear or is_dense(layer)


def _block_by_block(
    blocks: Sequence[Any],
    x: jax.Array,
    pools: Sequence[BlockState],
    slots: jax.Array,
    reset: jax.Array | None,
) -> tuple[jax.Array, list[BlockState]]:
    x, v_first, after = x[:, None], None, []
    flags = Flags(None, None if reset is None else reset[:, None])
    flags = flags.in_pool(slots, pools[0].time_shift.shape[0], x)
    for block, pool in zip(blocks, pools, strict=True):
        x, pool, v_first = _advance(block, x, pool, flags, v_first)
        after.append(pool)
    return x[:, 0], after


_advance = jax.jit(lambda block, *arguments: block._advance_in_pool(*arguments))
_decoder = Decoder(_weights_of, _block_by_block)
