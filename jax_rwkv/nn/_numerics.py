"""Parameters, norms and initialisers shared by every RWKV version."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jax_rwkv._binding import matmul, sums_dtype
from jax_rwkv.ops.rwkv7_block import HEAD_NORM_EPSILON, LAYER_NORM_EPSILON, standardise

FLOAT_DTYPES = ("bfloat16", "float16", "float32")


def float_dtype(dtype: DTypeLike, argument: str) -> np.dtype[Any]:
    name = jnp.dtype(dtype).name
    if name not in FLOAT_DTYPES:
        raise TypeError(f"{argument} must be one of {', '.join(FLOAT_DTYPES)}; got {name}.")
    return jnp.dtype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))  # One compilation per shape, whatever the gain.
def _orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, gain: float) -> jax.Array:
    # QR has no 16-bit kernels.
    return (gain * jax.nn.initializers.orthogonal()(key, shape, jnp.float32)).astype(dtype)


def orthogonal(gain: float) -> Initializer:
    def initialise(
        key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None
    ) -> jax.Array:
        matrix: jax.Array = _orthogonal(key, tuple(shape), dtype, gain)
        return matrix

    return initialise


def uniform(limit: float) -> Initializer:
    def initialise(
        key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None
    ) -> jax.Array:
        return jax.random.uniform(key, shape, jnp.float32, -limit, limit).astype(dtype)

    return initialise


def _dot_general(x: jax.Array, matrix: jax.Array, axes: Any, **options: Any) -> jax.Array:
    """A product whose derivatives are products of bfloat16, even if its result is wider.

    A float32 cotangent would make them TF32 products, at half the speed.
    """

    def wide(x: jax.Array, matrix: jax.Array, **changed: Any) -> jax.Array:
        return jax.lax.dot_general(x, matrix, axes, **options | changed)

    out_dtype = options.get("preferred_element_type")
    if sums := sums_dtype(x.dtype):
        return wide(x, matrix, preferred_element_type=sums).astype(out_dtype or x.dtype)
    if not out_dtype or x.dtype != jnp.bfloat16:  # A loss's gradient would underflow float16.
        return wide(x, matrix)

    def push_forward(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result = product(*primals)
        _, change = jax.jvp(functools.partial(wide, preferred_element_type=None), primals, tangents)
        return result, change.astype(result.dtype)

    product = jax.custom_jvp(lambda x, matrix: wide(x, matrix))
    product.defjvp(push_forward)
    result: jax.Array = product(x, matrix)
    return result


@dataclasses.dataclass(frozen=True)
class Numerics:
    """Makes layers that store parameters in `param_dtype` and multiply matrices in `dtype`."""

    dtype: np.dtype[Any]
    param_dtype: np.dtype[Any]

    @property
    def precision(self) -> jax.lax.Precision | None:
        # By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
        return jax.lax.Precision.HIGHEST if self.dtype == jnp.float32 else None

    @property
    def in_range(self) -> DTypeLike | None:
        """The `out_dtype` of a product that may pass 65,504, which is float16's largest value."""
        return jnp.float32 if self.dtype == jnp.float16 else None

    def matmul(self, x: jax.Array, matrix: nnx.Param[jax.Array] | jax.Array) -> jax.Array:
        weights = matrix[...].astype(self.dtype)
        return matmul(x.astype(self.dtype), weights, precision=self.precision)

    def constant(self, value: ArrayLike) -> nnx.Param[jax.Array]:
        return nnx.Param(jnp.asarray(np.asarray(value).astype(self.param_dtype)))

    def matrix(
        self, rows: int, columns: int, initialise: Initializer, rngs: nnx.Rngs
    ) -> nnx.Param[jax.Array]:
        return nnx.Param(initialise(rngs.params(), (rows, columns), self.param_dtype))

    def linear(
        self,
        inputs: int,
        outputs: int,
        initialise: Initializer,
        rngs: nnx.Rngs,
        out_dtype: DTypeLike | None = None,
    ) -> nnx.Linear:
        return nnx.Linear(
            inputs,
            outputs,
            use_bias=False,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            preferred_element_type=out_dtype,
            kernel_init=initialise,
            dot_general=_dot_general,
            rngs=rngs,
        )


def channels(vector: nnx.Param[jax.Array], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A per-channel parameter, shaped to broadcast over [B, T]."""
    return vector[...].astype(dtype)[None, None]


class LayerNorm(nnx.Module):
    """[B, T, C] to float32 [B, T, C]."""

    def __init__(self, width: int, numerics: Numerics, scale: float = 1.0) -> None:
        self.scale = numerics.constant(np.full(width, scale))
        self.bias = numerics.constant(np.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.affine(standardise(x.astype(jnp.float32), LAYER_NORM_EPSILON))

    def affine(self, x: jax.Array) -> jax.Array:
        return x * channels(self.scale) + channels(self.bias)


class HeadNorm(LayerNorm):
    """A norm over each head: [B, T, H, N] to float32 [B, T, H * N]."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.affine(jax.lax.collapse(standardise(x, HEAD_NORM_EPSILON), 2))
