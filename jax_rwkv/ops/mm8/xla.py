"""mm8 as XLA's own product, on weights dequantised to the activations' dtype."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix, expand


def product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    return multiply(x, expand(q, x.dtype), out_dtype)


def multiply(x: Array, weight: Array, out_dtype: DTypeLike) -> Array:
    wide = state_dtype(x.dtype)
    precision = lax.Precision.HIGHEST if x.dtype == wide else lax.Precision.DEFAULT
    # Asking for the output's own dtype saves a pass over it; the sums are float32 either way.
    sums = out_dtype if out_dtype == x.dtype else wide
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=sums).astype(out_dtype)
