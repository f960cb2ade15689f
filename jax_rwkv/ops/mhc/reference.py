"""The definitions behind mHC. XLA fuses them as they stand, so they are the fallback too."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops.checks import state_dtype


def mix(x: Array, h: Array, y: Array | None, g: Array | None) -> list[Array]:
    """`out[i] = sum_j h[i, j] x[j] + g[i] y`, of which every stream function is a case."""
    # A matrix product this narrow would waste a matrix unit, and round its operands there.
    out = (h[..., None] * x.astype(h.dtype)[..., None, :, :]).sum(-2)
    if y is not None and g is not None:
        out += g[..., None] * y.astype(g.dtype)[..., None, :]
    return [out.astype(x.dtype)]


def sinkhorn(logits: Array, *, num_iters: int, eps: float) -> list[Array]:
    # On logarithms, a column that underflows at first recovers, and its gradient stays finite.
    def normalise(logs: Array, axis: int) -> Array:
        return logs - jnp.log(jnp.exp(logs).sum(axis, keepdims=True) + eps)

    first = normalise(jax.nn.log_softmax(logits, axis=-1), -2)
    last = lax.fori_loop(1, num_iters, lambda _, logs: normalise(normalise(logs, -1), -2), first)
    return [jnp.exp(last)]


def rmsnorm(x: Array, *, eps: float) -> list[Array]:
    wide = x.astype(state_dtype(x.dtype))
    return [(wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype)]
