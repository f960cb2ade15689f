"""The kernel, whose definition is `jnp.unstack`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import Kernel, custom_call, dispatch
from jax_rwkv._binding.dispatch import Implementation


def unstack(x: Array, *, implementation: Implementation | None = None) -> list[Array]:
    """The rows of an array that is on one device."""
    plan = dispatch.plan("unstack", implementation, None)
    if plan.implementation != "cuda" or x.size == 0 or x.size // len(x) * x.dtype.itemsize % 4:
        return list(jnp.unstack(x))
    return _kernel(x, required=plan.required)


def _copy_rows(x: Array) -> list[Array]:
    flat = x.reshape(len(x), -1)
    results = [("X", flat.shape[1:], x.dtype)] * len(x)
    rows = custom_call("jax_rwkv_unstack", [("RX", flat)], results, rows=np.int32(len(x)))
    return [row.reshape(x.shape[1:]) for row in rows]


_kernel = Kernel("unstack", fallback=jnp.unstack, infer=_copy_rows, shared=(0,))
