"""rope with angles that stay accurate at any position, without float64.

A float32 product of position and frequency is off by 0.004 radians at position 131,071. Here a
turn is 2^32 units, so that integer overflow takes off the whole turns exactly.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv.ops.rope import reference

_UNITS_PER_RADIAN = 2**32 / (2 * np.pi)


def rotate(
    x: Array,
    positions: Array,
    *,
    base: float,
    rotary_dim: int,
    interleaved: bool,
    transposed: bool = False,
) -> list[Array]:
    frequencies = reference.frequencies(base, rotary_dim, x.ndim)
    if x.dtype == jnp.float64:
        angles = positions.astype(x.dtype) * frequencies
    else:
        fraction, whole = np.modf(frequencies * _UNITS_PER_RADIAN % 2**32)
        wrapped = (positions.astype(jnp.uint32) * whole.astype(np.uint32)).view(jnp.int32)
        rest = positions.astype(jnp.float32) * fraction.astype(np.float32)
        angles = (wrapped.astype(jnp.float32) + rest) * (1 / _UNITS_PER_RADIAN)
    return [reference.turn(x, -angles if transposed else angles, interleaved)]
