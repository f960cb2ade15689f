"""Regroups an axis, such as that of the heads, and leaves it sharded as it is."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def for_each_head(x: Array, like: Array, axis: int = -2) -> Array:
    """Gives each head that `like` has along `axis` the x of its group."""
    return repeat(x, like.shape[axis] // x.shape[axis], axis)


def repeat(x: Array, times: int, axis: int) -> Array:
    if times == 1:
        return x
    axis %= x.ndim
    return merge(jnp.repeat(jnp.expand_dims(x, axis + 1), times, axis + 1), axis)


def split(x: Array, axis: int, first: int) -> Array:
    """Cuts an axis into two, of which the first has this size."""
    axis %= x.ndim
    return _reshape(x, axis, 1, (first, x.shape[axis] // first))


def merge(x: Array, axis: int) -> Array:
    """Joins an axis with the next."""
    axis %= x.ndim
    return _reshape(x, axis, 2, (x.shape[axis] * x.shape[axis + 1],))


def _reshape(x: Array, axis: int, count: int, sizes: tuple[int, ...]) -> Array:
    shape, sharding = (*x.shape[:axis], *sizes, *x.shape[axis + count :]), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(shape)
    old = tuple(sharding.spec)
    spec = jax.P(*old[: axis + 1], *[None] * (len(sizes) - 1), *old[axis + count :])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))
