"""What can take the place of a model's `nnx.Linear`."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_rwkv import Implementation, QuantizedMatrix, dequantize, mm8
from jax_rwkv.nn._numerics import Numerics


class Quantized(nnx.Variable[jax.Array]):
    """Part of an 8-bit matrix. It is no `nnx.Param`, so nothing trains it."""


class QuantizedLinear(nnx.Module):
    """Has the sizes and dtypes of `like`, and multiplies by `matrix`."""

    def __init__(
        self, matrix: QuantizedMatrix, like: nnx.Linear, implementation: Implementation | None
    ) -> None:
        self.values, self.mx, self.rx, self.my, self.ry = map(Quantized, matrix)
        self.in_features, self.out_features = like.in_features, like.out_features
        self.dtype: Any = like.dtype
        self.param_dtype = like.param_dtype
        self.out_dtype: Any = like.preferred_element_type
        self.implementation = implementation

    def __call__(self, x: jax.Array) -> jax.Array:
        return mm8(
            x.astype(self.dtype),
            self.matrix(),
            out_dtype=self.out_dtype,
            implementation=self.implementation,
        )

    def matrix(self) -> QuantizedMatrix:
        parts = self.values, self.mx, self.rx, self.my, self.ry
        return QuantizedMatrix(*(part.get_value() for part in parts))

    def dense(self) -> jax.Array:
        """The float32 [in, out] matrix that the layer multiplies by."""
        return dequantize(self.matrix(), jnp.float32)


def is_dense(layer: object) -> bool:
    """Whether it is one product with its `kernel`."""
    return type(layer) is nnx.Linear and not layer.use_bias


def checked_alpha(owner: str, alpha: object) -> float:
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
        raise TypeError(f"{owner} must be a number; got {alpha!r:.40}.")
    if not 0 < float(alpha) < math.inf:
        raise ValueError(f"{owner} must be positive and finite; got {alpha}.")
    return float(alpha)


class LoRALinear(nnx.Module):
    """`base`, plus `alpha / rank` times a product of float32 factors. By default that is 1."""

    def __init__(
        self,
        base: nnx.Linear | QuantizedLinear,
        rank: int,
        rngs: nnx.Rngs,
        alpha: float | None = None,
    ) -> None:
        self.base = base
        self.in_features, self.out_features = base.in_features, base.out_features
        self.param_dtype = base.param_dtype
        self.alpha = checked_alpha("LoRA's alpha", rank if alpha is None else alpha)
        self.scale = self.alpha / rank
        self.numerics = Numerics(jnp.dtype(base.dtype or jnp.float32), jnp.dtype(jnp.float32))
        down = jax.nn.initializers.lecun_normal()(
            rngs.params(), (self.in_features, rank), jnp.float32
        )
        self.lora_a = nnx.LoRAParam(down)
        self.lora_b = nnx.LoRAParam(jnp.zeros((rank, self.out_features), jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        y, numerics = self.base(x), self.numerics
        if numerics.dtype == jnp.float16 != y.dtype:  # The base left float16 for want of range.
            numerics = Numerics(y.dtype, numerics.param_dtype)
        change = numerics.matmul(self.scale * numerics.matmul(x, self.lora_a), self.lora_b)
        return y + change.astype(y.dtype)

    def dense(self) -> jax.Array:
        """The float32 [in, out] matrix that the layer multiplies by."""
        base = self.base.kernel[...] if isinstance(self.base, nnx.Linear) else self.base.dense()
        change = jnp.matmul(self.lora_a[...], self.lora_b[...], precision=jax.lax.Precision.HIGHEST)
        return base.astype(jnp.float32) + self.scale * change
