"""mm8 as XLA's own product, on weights dequantised to the activations' dtype."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix, expand


def product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    result: Array = _rounded_product(x, expand(q, state_dtype(x.dtype)), out_dtype)
    return result


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rounded_product(x: Array, weight: Array, out_dtype: DTypeLike) -> Array:
    return multiply(x, weight.astype(x.dtype), out_dtype)


@partial(_rounded_product.defjvp, symbolic_zeros=True)
def _with_change(out_dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The weight's gradient stays wide: its sums for the offsets can cancel."""
    (x, weight), (dx, d_weight) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(multiply(dx, weight.astype(x.dtype), out_dtype))
    if not isinstance(d_weight, SymbolicZero):
        terms.append(multiply(x.astype(weight.dtype), d_weight, out_dtype))
    return _rounded_product(x, weight, out_dtype), reduce(jnp.add, terms)


def multiply(x: Array, weight: Array, out_dtype: DTypeLike) -> Array:
    wide = state_dtype(x.dtype)
    precision = lax.Precision.HIGHEST if x.dtype == wide else lax.Precision.DEFAULT
    # Asking for the output's own dtype saves a pass over it; the sums are float32 either way.
    sums = out_dtype if out_dtype == x.dtype else wide
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=sums).astype(out_dtype)
