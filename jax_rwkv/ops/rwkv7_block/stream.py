"""RWKV-7's residual stream, in a form that a matrix product can add to as it finishes."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype


class Stream(NamedTuple):
    """The sum of two arrays [..., C], of which updates go to `rest`. Padding may hold anything.

    So an update is rounded relative to its own size, not to the stream's. The cotangent has two
    parts too: that of `rest` is the whole, rounded, and that of `coarse` is what the rounding left.
    """

    rest: Array  # In the activations' dtype.
    coarse: Array  # bfloat16, which has float32's range.

    @classmethod
    def of(cls, x: Array, dtype: DTypeLike) -> Self:
        x = x.astype(state_dtype(jnp.dtype(dtype)))
        coarse = _rounded(x, jnp.bfloat16)
        return cls((x - lax.stop_gradient(coarse)).astype(dtype), coarse.astype(jnp.bfloat16))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rest.shape

    def plus(self, update: Array) -> Self:
        return self._replace(rest=self.rest + update.astype(self.rest.dtype))

    def total(self) -> Array:
        """In float32."""
        rest, coarse = (part.astype(state_dtype(self.rest.dtype)) for part in self)
        return coarse + lax.stop_gradient(rest) + _rounded(_change(rest - coarse), self.rest.dtype)

    def following(self, total: Array) -> Self:
        """The same parts, with the derivatives of `of(total)`."""
        change = _change(total)
        return type(self)(*(lax.stop_gradient(part) + change.astype(part.dtype) for part in self))


def _rounded(x: Array, dtype: DTypeLike) -> Array:
    """To the digits of `dtype`. XLA would drop a cast there and back."""
    wide, narrow = map(jnp.finfo, (x.dtype, dtype))
    return lax.reduce_precision(x, wide.nexp, narrow.nmant)


def _change(x: Array) -> Array:
    """0, with the derivatives of x."""
    return x - lax.stop_gradient(x)
