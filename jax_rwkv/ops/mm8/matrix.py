"""The official runtime's `i8` weight format."""

import itertools
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv.ops import checks


class QuantizedMatrix(NamedTuple):
    """Stands for the [in, out] matrix `(values + 0.5) * ry[:, None] * rx + my[:, None] + mx`."""

    values: Array  # [in, out], uint8.
    mx: Array  # [out]
    rx: Array  # [out]
    my: Array  # [in]
    ry: Array  # [in]


def quantize(weight: ArrayLike) -> QuantizedMatrix:
    """Rounds an [in, out] matrix to 8 bits, by the official runtime's recipe.

    The offsets and scales are float32 (float64 for a float64 matrix). A row or column with no
    range left gets the scale 0, where the official recipe divides by 0.

    Example:
        >>> q = jax_rwkv.quantize(jnp.eye(64, 32))
        >>> print(q.values.shape, q.values.dtype)
        (64, 32) uint8
    """
    (weight,) = checks.activations("quantize", "in, out", {"weight": weight})
    if weight.size == 0:
        raise ValueError(f"quantize: weight must not be empty; got shape {weight.shape}.")
    q: QuantizedMatrix = _quantize(weight)
    return q


def dequantize(q: QuantizedMatrix, dtype: DTypeLike = jnp.float32) -> Array:
    """The [in, out] matrix that `q` stands for, computed in float32 or more and rounded once.

    Example:
        >>> q = jax_rwkv.quantize(jnp.array([[1.0, 2.0], [4.0, 3.0]]))
        >>> print(jax_rwkv.dequantize(q).round())
        [[1. 2.]
         [4. 3.]]
    """
    weight: Array = expand(
        checked("dequantize", q), checks.float_dtype("dequantize", "dtype", dtype)
    )
    return weight


def checked(op: str, q: QuantizedMatrix) -> QuantizedMatrix:
    """Validates `q`, and makes its fields JAX arrays."""
    if not isinstance(q, QuantizedMatrix):
        raise TypeError(
            f"{op}: q must be a QuantizedMatrix; got {type(q).__name__}. Pass quantize(weight)."
        )
    fields = {name: checks.as_array(op, f"q.{name}", x) for name, x in q._asdict().items()}
    values = fields["values"]
    if values.dtype != jnp.uint8:
        raise TypeError(f"{op}: q.values must be uint8; got {values.dtype}.")
    if values.ndim != 2:
        raise ValueError(f"{op}: q.values must be [in, out]; got shape {values.shape}.")
    for name, axis in (("mx", 1), ("rx", 1), ("my", 0), ("ry", 0)):
        x, size = fields[name], values.shape[axis]
        checks.check_shape(op, f"q.{name}", x, ("in", "out")[axis], (size,), "q.values")
        checks.float_dtype(op, f"q.{name}", x.dtype)
    return QuantizedMatrix(**fields)


@partial(jax.jit, static_argnames="dtype")
def expand(q: QuantizedMatrix, dtype: DTypeLike) -> Array:
    """`dequantize`, without the checks."""
    wide = checks.state_dtype(dtype)
    values, mx, rx, my, ry = (x.astype(wide) for x in q)
    return ((values + 0.5) * ry[:, None] * rx[None] + my[:, None] + mx[None]).astype(dtype)


def _divide(x: Array, divisor: Array) -> Array:
    """Rounds as IEEE does. XLA's quotient may be a bit off, and so a weight's level too."""
    limits = np.finfo(x.dtype)

    def halves(y: Array) -> tuple[Array, Array]:  # Short enough for their products to be exact.
        high = lax.reduce_precision(y, limits.nexp, limits.nmant // 2)
        return high, y - high

    quotient, remainder = x / divisor, x
    for first, second in itertools.product(halves(quotient), halves(divisor)):
        remainder -= first * second
    return quotient + remainder / divisor


@jax.jit
def _quantize(weight: Array) -> QuantizedMatrix:
    rest = weight.astype(checks.state_dtype(weight.dtype))
    offsets, ranges = {}, {}
    for axis in (1, 0) if rest.shape[0] > rest.shape[1] else (0, 1):
        offsets[axis] = rest.min(axis)
        rest -= jnp.expand_dims(offsets[axis], axis)
    for axis in (0, 1):
        ranges[axis] = rest.max(axis)
        rest = _divide(rest, jnp.expand_dims(jnp.where(ranges[axis] == 0, 1, ranges[axis]), axis))
    values = jnp.clip(jnp.floor(rest * 256), 0, 255).astype(jnp.uint8)
    return QuantizedMatrix(values, offsets[0], ranges[0] / 16, offsets[1], ranges[1] / 16)
