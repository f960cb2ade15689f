"""The kernels, for arrays of one device."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import Kernel, custom_call, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.recurrence import PoolRows


def has_whole_words(row_shape: Sequence[int], dtype: np.dtype[np.generic]) -> bool:
    size = math.prod(row_shape) * dtype.itemsize
    return size > 0 and size % 4 == 0


def unstack(x: Array, *, implementation: Implementation | None = None) -> list[Array]:
    """As `jnp.unstack`."""
    plan = dispatch.plan("unstack", implementation, None)
    if plan.implementation != "cuda" or not has_whole_words(x.shape[1:], x.dtype):
        return list(jnp.unstack(x))
    return _unstack(x, required=plan.required)


def copy_slots(
    slots: Array, sources: Array, *pools: Array, implementation: Implementation | None = None
) -> list[Array]:
    """In each pool, copies row `sources[i]` to row `slots[i]`, unless either is outside it.

    The pools are of one length. No row may be written twice, or both read and written.
    """
    plan = dispatch.plan("copy_slots", implementation, None)
    fits = all(has_whole_words(pool.shape[1:], pool.dtype) for pool in pools)
    if plan.implementation != "cuda" or not fits:
        return _copy_each(slots, sources, *pools)
    return _copy_slots(slots, sources, *pools, required=plan.required)


def _unstack_at_once(x: Array) -> list[Array]:
    axes = "X" * x.ndim
    results = [(axes[1:], x.shape[1:], x.dtype)] * len(x)
    return custom_call("jax_rwkv_unstack", [(axes, x)], results, count=np.int32(len(x)))


def _copy_each(slots: Array, sources: Array, *pools: Array) -> list[Array]:
    read = PoolRows(sources)
    written = PoolRows(jnp.where(read.active(pools[0]), slots, -1))
    return [written.write(pool, read.read(pool)) for pool in pools]


def _copy_at_once(slots: Array, sources: Array, *pools: Array) -> list[Array]:
    return custom_call(
        "jax_rwkv_copy_slots",
        [("X" * x.ndim, x) for x in (slots, sources, *pools)],
        [("X" * x.ndim, x.shape, x.dtype) for x in pools],
        aliases={2 + i: i for i in range(len(pools))},
        count=np.int32(len(pools)),
        size=np.int32(len(pools[0])),
    )


_unstack = Kernel("unstack", fallback=jnp.unstack, infer=_unstack_at_once, shared=(0,))
_copy_slots = Kernel("copy_slots", fallback=_copy_each, infer=_copy_at_once)
