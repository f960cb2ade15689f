"""`output` with the gate's second low-rank product inside, so that the gate never reaches memory.

The gate stays an operand: the definition reads it, and its gradient reaches the factors through
XLA's products. The kernel reads only the factors, so XLA drops the product that made the gate.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rwkv._binding import Kernel, extension
from jax_rwkv.ops.rwkv7_block import cuda, reference
from jax_rwkv.ops.rwkv7_block.operands import OutputOperands

HEAD_SIZE, STRIP, WARPS, TILE = 64, 128, 8, 128  # As in the kernel.
MOST_MULTIPROCESSORS = 144
EPS = np.float32(reference.HEAD_NORM_EPSILON)


def takes(given: OutputOperands, hidden: Array, matrix: Array) -> bool:
    batch, time, heads, size = given.y.shape
    if not all(isinstance(n, int) for n in given.y.shape) or batch * time < TILE:
        return False
    if any(jax.typeof(x).sharding.mesh.size > 1 for x in (*given, hidden, matrix)):
        return False
    fits = size == HEAD_SIZE and heads * size % STRIP == 0 and len(matrix) % 8 == 0
    return fits and given.y.dtype == jnp.bfloat16 and given.scale.dtype != jnp.float16


def run(hidden: Array, matrix: Array, given: OutputOperands, *, required: bool) -> Array:
    """As `cuda.output`, whose parameters have a copy for each row."""
    if not extension.has_hopper():
        plain: Array = cuda.output(given, required=required)
        return plain

    def one_row(x: Array) -> Array:  # So the blocks share the tokens evenly.
        return lax.collapse(x, 0, 2)[None]

    *activations, scale, bias = given
    factors = map(lax.stop_gradient, (one_row(hidden), matrix))
    (result,) = _kernel(
        *map(one_row, activations), scale[:1], bias[:1], *factors, required=required
    )
    return result.reshape(given.y.shape)


class _Handler(cuda.Handler):
    def stretches(self, direction: str) -> int:
        blocks = -(-MOST_MULTIPROCESSORS * STRIP // (self._sizes["H"] * HEAD_SIZE))
        return WARPS * min(blocks, -(-self._sizes["T"] // TILE))


def _handler_operands(*operands: Any) -> tuple[cuda.Handler, list[Any], list[Array]]:
    y, v, _, score, scale, bias, hidden, matrix = operands
    activations = [("THN", y), ("THN", v), ("TH", score), ("TR", hidden), ("RC", matrix)]
    return _Handler("factored_output", "THN", y), activations, [scale, bias]


def _forward(*operands: Any) -> list[Array]:
    handler, activations, parameters = _handler_operands(*operands)
    return handler.forward(activations, parameters, [handler.result("THN", jnp.bfloat16)], eps=EPS)


def _backward(operands: Sequence[Any], _: Array, cotangents: Sequence[Any]) -> list[Array]:
    handler, activations, parameters = _handler_operands(*operands)
    gradients, sums = handler.backward(
        [*activations, handler.or_zeros("THN", cotangents[0], jnp.bfloat16)],
        parameters,
        [*[handler.result("THN", jnp.bfloat16)] * 3, handler.result("TH", jnp.float32)],
        eps=EPS,
    )
    return [*gradients, *sums, jnp.zeros_like(operands[-2])]


_kernel = Kernel(
    "rwkv7_factored_output",
    fallback=lambda *operands: [reference.output(OutputOperands._make(operands[:-2]))],
    infer=_forward,
    backward=_backward,
    shared=[len(OutputOperands._fields) + 1],
)
