"""`squared_relu(x @ key) @ value`, with no pass of its own for the activation or its slope."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_rwkv._binding import dispatch, extension, matmul
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.squared_relu import cuda

# With fewer, the kernel's large tiles would leave multiprocessors idle. XLA has smaller ones.
FEWEST_ROWS, FEWEST_HIDDEN_VALUES = 1024, 2**24


def feed_forward(
    x: Array, key: Array, value: Array, implementation: Implementation | None
) -> Array | None:
    """None if the kernel would not gain, or does not take the call: XLA's products then do it."""
    rows, meshes = math.prod(x.shape[:-1]), [jax.typeof(a).sharding.mesh for a in (x, key, value)]
    if not isinstance(rows, int) or rows < FEWEST_ROWS or rows * len(value) < FEWEST_HIDDEN_VALUES:
        return None
    if x.dtype not in (jnp.bfloat16, jnp.float16) or not cuda.takes(key):
        return None
    if any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return None
    plan = dispatch.plan("RWKV-7", implementation, None)
    if plan.implementation != "cuda" or not extension.has_hopper():
        return None
    y: Array = _feed_forward(plan.required, x, key, value)
    return y


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _feed_forward(required: bool, x: Array, key: Array, value: Array) -> Array:
    return cuda.squares(x, key, required=required)[0] @ value


@_feed_forward.defjvp
def _push_forward(required: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, key, value), (dx, dkey, dvalue) = primals, tangents
    (squares,) = cuda.squares(x, key, required=required)
    dhidden = dx @ key + matmul(x, dkey)
    (change,) = cuda.through_slope(dhidden, value, squares, required=required)
    return squares @ value, change + matmul(squares, dvalue)
