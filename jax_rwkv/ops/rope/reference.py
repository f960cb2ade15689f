"""The definition of rope. `x` is [..., N] and `positions` is [..., 1], or broadcasts to that."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jax_rwkv.ops.checks import state_dtype


def frequencies(base: float, rotary_dim: int, rank: int) -> NDArray[np.float64]:
    """Radians per position for each pair, on the last of `rank` axes."""
    exponents = -np.arange(0, rotary_dim, 2, dtype=np.float64) / rotary_dim
    return np.power(base, exponents).reshape(*[1] * (rank - 1), -1)


def rotate(x: Array, positions: Array, *, base: float, rotary_dim: int, interleaved: bool) -> Array:
    wide = state_dtype(x.dtype)
    angles = positions.astype(wide) * frequencies(base, rotary_dim, x.ndim).astype(wide)
    return turn(x, angles, interleaved)


def turn(x: Array, angles: Array, interleaved: bool) -> Array:
    """Turns pair j by `angles[..., j]`."""
    pairs = angles.shape[-1]
    turning = x[..., : 2 * pairs].astype(angles.dtype)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    p, q = jnp.unstack(turning.reshape(*x.shape[:-1], *shape), axis=axis)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.stack([p * cos - q * sin, q * cos + p * sin], axis).reshape(turning.shape)
    return jnp.concatenate([turned.astype(x.dtype), x[..., 2 * pairs :]], axis=-1)
