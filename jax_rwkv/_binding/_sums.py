"""Products of bfloat16 whose gradients XLA sums in float32, on every version of JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding.dispatch import default_platform

# On a CPU these versions sum a bfloat16 matrix's gradient in the dtype of the product.
SUMS_NARROWLY = (0, 11, 2) <= jax.__version_info__ < (0, 12, 1)


def sums_dtype(dtype: DTypeLike) -> DTypeLike | None:
    """The `preferred_element_type`, if any, that a product of `dtype` needs."""
    at_risk = SUMS_NARROWLY and dtype == jnp.bfloat16 and default_platform() == "cpu"
    return jnp.float32 if at_risk else None


def matmul(x: Array, matrix: Array, **options: Any) -> Array:
    """`x @ matrix`, for operands of one dtype."""
    sums = sums_dtype(x.dtype)
    return jnp.matmul(x, matrix, preferred_element_type=sums, **options).astype(x.dtype)
