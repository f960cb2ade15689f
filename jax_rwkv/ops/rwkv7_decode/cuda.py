"""The operands of the decoding handler, and which calls it takes.

Its definition is the layers' own code, which their caller hands in.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import Kernel, custom_call, dispatch, extension
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix
from jax_rwkv.ops.rwkv7_block import HEAD_NORM_EPSILON, LAYER_NORM_EPSILON

# As in launch.h.
_MAX_ROWS, _MAX_PORTABLE_ROWS, _MAX_WIDTH, _MAX_HIDDEN, _HEAD_SIZE = 256, 64, 4096, 16384, 64
_MIX_PLANES, _PROJECTION_PLANES, _SUM_PLANES, _MAX_PARTS = 11, 8, 9, 128

_OP = "RWKV-7"
States = Sequence[Sequence[Array]]  # For each block: time_shift, wkv and channel_shift, as pools.


class BlockWeights(NamedTuple):
    time_norm: Sequence[Array]  # Scale and bias, then the shares of r, k, v, w, a and g.
    heads: Sequence[Array]  # w0, a0, v0, k_k, k_a and r_k, then the head norm's scale and bias.
    channel_norm: Sequence[Array]  # Scale, bias and the key's share.
    low_rank: Sequence[Array]  # w1, w2, a1, a2, g1, g2, v1, v2.
    linear: Sequence[Array | QuantizedMatrix]  # r, k, v, output, and the channel mix's two.


class Decoder:
    """Runs blocks on `x` [B, C], where row i has the states at `slots[i]` and may be reset first.

    Args:
      weights_of: a block's weights, or None if it has parts that the kernels do not.
      definition: `(blocks, x, states, slots, reset) -> (x, states)`, for other platforms and for
        derivatives.
    """

    def __init__(
        self,
        weights_of: Callable[[Any], BlockWeights | None],
        definition: Callable[..., tuple[Array, States]],
    ) -> None:
        def on_leaves(function: Callable[..., Any]) -> Callable[..., list[Array]]:
            return lambda *leaves, structure: jax.tree.leaves(
                function(*structure.unflatten(leaves))
            )

        self._weights_of = weights_of
        self._kernel = Kernel(
            "rwkv7_decode",
            fallback=on_leaves(definition),
            infer=on_leaves(lambda blocks, *rest: _call(list(map(weights_of, blocks)), *rest)),
            shared=range(sys.maxsize),
        )

    def __call__(
        self,
        blocks: Sequence[Any],
        x: Array,
        states: States,
        slots: Array,
        reset: Array | None,
        implementation: Implementation | None,
    ) -> tuple[Array, States] | None:
        """None if the kernels do not take the call, which is then for the blocks to run."""
        leaves, structure = jax.tree.flatten((blocks, x, states, slots, reset))
        if not isinstance(x.shape[0], int) or not 0 < len(x) <= _MAX_ROWS or not states[0][0].size:
            return None
        if not _fit(list(map(self._weights_of, blocks)), len(x)) or not all(map(_is_local, leaves)):
            return None
        plan = dispatch.plan(_OP, implementation, None)
        if plan.implementation != "cuda":
            return None
        outputs = self._kernel(*leaves, required=plan.required, structure=structure)
        x, states = jax.tree.unflatten(jax.tree.structure((x, states)), outputs)
        return x, states


def _is_local(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.size <= 1)


def _fit(blocks: Sequence[BlockWeights | None], rows: int) -> bool:
    first = blocks[0]
    if first is None or any(_types(block) != _types(first) for block in blocks):
        return False
    matrices = [x for x in first.linear if isinstance(x, QuantizedMatrix)]
    plain: list[Any] = [*jax.tree.leaves(first[:-1]), *(() if matrices else first.linear)]
    width, hidden = jax.tree.leaves(first.linear[-2])[0].shape
    return (
        len(matrices) in (0, len(first.linear))
        and (rows <= _MAX_PORTABLE_ROWS or (not matrices and extension.has_hopper()))
        and all(factor.dtype == jnp.float32 for matrix in matrices for factor in matrix[1:])
        and {x.dtype.name for x in plain} in ({"bfloat16"}, {"float16"})
        and first.heads[5].shape[-1] == _HEAD_SIZE
        and width <= _MAX_WIDTH
        and hidden <= _MAX_HIDDEN
        and hidden % 16 == 0
        and all(x.shape[1] % 8 == 0 and x.shape[1] <= width for x in first.low_rank)
    )


def _types(block: BlockWeights | None) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(block)]


def _call(
    blocks: Sequence[Any], x: Array, states: States, slots: Array, reset: Array | None
) -> list[Array]:
    def axes(shape: Sequence[int]) -> str:  # All are named, so that none is a batch axis.
        return "WXYZ"[: len(shape)]

    (rows, width), hidden = x.shape, jax.tree.leaves(blocks[0].linear[-1])[0].shape[0]
    results: list[tuple[Sequence[int], Any]] = [
        (x.shape, jnp.float32),
        ((_MIX_PLANES, rows, width), jnp.uint16),
        ((_PROJECTION_PLANES, rows, width), jnp.uint16),
        ((rows, hidden), jnp.uint16),
        ((_SUM_PLANES, rows, width), jnp.float32),
        ((3, rows, _MAX_PARTS, 4), jnp.float32),
    ]
    operands, aliases = [x, slots, jnp.zeros(0, bool) if reset is None else reset], {}
    first_state = len(results)
    for pools, weights in zip(states, blocks, strict=True):
        for pool in pools:
            aliases[len(operands)] = len(results)
            operands.append(pool)
            results.append((pool.shape, pool.dtype))
        operands += jax.tree.leaves(weights)
    outputs = custom_call(
        "jax_rwkv_rwkv7_decode",
        [(axes(operand.shape), operand) for operand in operands],
        [(axes(shape), shape, dtype) for shape, dtype in results],
        aliases,
        blocks=np.int32(len(blocks)),
        quantized=np.bool_(isinstance(blocks[0].linear[0], QuantizedMatrix)),
        norm_epsilon=np.float32(LAYER_NORM_EPSILON),
        head_epsilon=np.float32(HEAD_NORM_EPSILON),
    )
    return [outputs[0], *outputs[first_state:]]
