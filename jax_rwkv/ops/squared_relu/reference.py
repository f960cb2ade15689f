"""The activation, whose derivative needs only its result."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp
def squared_relu(x: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.relu(x))


@squared_relu.defjvp
def _squared_relu_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """From the result, which the next product keeps anyway, so that the input is not saved."""
    result = squared_relu(*primals)
    return result, times_slope(result, tangents[0])


@functools.partial(jax.checkpoint, prevent_cse=False)  # Or the slope would be saved instead.
def times_slope(square: jax.Array, x: jax.Array) -> jax.Array:
    # The root's own derivative is infinite at 0.
    root = jnp.sqrt(jnp.where(square == 0, 1, square).astype(jnp.float32))
    return jnp.where(square == 0, 0, 2 * root).astype(x.dtype) * x
