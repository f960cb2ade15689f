"""The definition of mm8."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix, expand


def product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    wide = state_dtype(x.dtype)
    y = jnp.matmul(x.astype(wide), expand(q, wide), precision=lax.Precision.HIGHEST)
    return y.astype(out_dtype)
