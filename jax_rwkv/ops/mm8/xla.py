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


def _product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    return multiply(x, expand(q, x.dtype), out_dtype)


product = jax.custom_jvp(_product, nondiff_argnums=(2,))


@partial(product.defjvp, symbolic_zeros=True)
def _with_change(out_dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, q), (dx, dq) = primals, tangents
    terms, wide = [], state_dtype(x.dtype)
    if not isinstance(dx, SymbolicZero):  # Its transpose keeps the bytes, not the wider matrix.
        terms.append(jax.checkpoint(partial(_product, out_dtype=out_dtype))(dx, q))
    changes = dq._asdict().items()
    if moving := {k: d for k, d in changes if k != "values" and not isinstance(d, SymbolicZero)}:
        # The weight's gradient stays wide: its sums for the offsets can cancel.
        start = {name: getattr(q, name) for name in moving}
        _, d_weight = jax.jvp(lambda at: expand(q._replace(**at), wide), [start], [moving])
        terms.append(multiply(x.astype(wide), d_weight, out_dtype))
    return product(*together(x, q), out_dtype), reduce(jnp.add, terms)


def together(x: Array, q: QuantizedMatrix) -> tuple[Array, QuantizedMatrix]:
    """Makes q wait for x. Otherwise XLA dequantises many layers at once, long before their use."""
    x, scale = lax.optimization_barrier((x, q.rx))
    return x, q._replace(rx=scale)


def multiply(x: Array, weight: Array, out_dtype: DTypeLike) -> Array:
    wide = state_dtype(x.dtype)
    precision = lax.Precision.HIGHEST if x.dtype == wide else lax.Precision.DEFAULT
    # Asking for the output's own dtype saves a pass over it; the sums are float32 either way.
    sums = out_dtype if out_dtype == x.dtype else wide
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=sums).astype(out_dtype)
