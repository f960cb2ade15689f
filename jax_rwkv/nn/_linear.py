"""What can take the place of a model's `nnx.Linear`."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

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
            self._matrix(),
            out_dtype=self.out_dtype,
            implementation=self.implementation,
        )

    def _matrix(self) -> QuantizedMatrix:
        return QuantizedMatrix(*(x[...] for x in (self.values, self.mx, self.rx, self.my, self.ry)))

    def dense(self) -> jax.Array:
        """The float32 [in, out] matrix that the layer multiplies by."""
        return dequantize(self._matrix(), jnp.float32)


class LoRALinear(nnx.Module):
    """`base`, plus a low-rank product whose factors are float32."""

    def __init__(self, base: nnx.Linear | QuantizedLinear, rank: int, rngs: nnx.Rngs) -> None:
        self.base = base
        self.in_features, self.out_features = base.in_features, base.out_features
        self.param_dtype = base.param_dtype
        self.numerics = Numerics(jnp.dtype(cast(DTypeLike, base.dtype)), jnp.dtype(jnp.float32))
        down = jax.nn.initializers.lecun_normal()(
            rngs.params(), (self.in_features, rank), jnp.float32
        )
        self.lora_a = nnx.LoRAParam(down)
        self.lora_b = nnx.LoRAParam(jnp.zeros((rank, self.out_features), jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        matmul = self.numerics.matmul
        return self.base(x) + matmul(matmul(x, self.lora_a), self.lora_b)

    def dense(self) -> jax.Array:
        """The float32 [in, out] matrix that the layer multiplies by."""
        base = self.base.kernel[...] if isinstance(self.base, nnx.Linear) else self.base.dense()
        change = jnp.matmul(self.lora_a[...], self.lora_b[...], precision=jax.lax.Precision.HIGHEST)
        return base.astype(jnp.float32) + change
