"""A residual connection over several streams (mHC; DeepSeek, arXiv 2512.24880)."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv import Implementation, mhc
from jax_rwkv.nn._layers import Block
from jax_rwkv.nn._numerics import Numerics, float_dtype
from jax_rwkv.ops import checks

_INITIAL_SCALE = 0.01
_OFF_DIAGONAL_LOGIT = -4.0  # Streams start almost unmixed, yet mixing has a gradient.


def widen_streams(x: ArrayLike, streams: int) -> jax.Array:
    """[..., C] to [..., streams, C], each stream a copy."""
    x = checks.tokens("widen_streams", "x", x, "C")
    return jnp.stack([x] * checks.count("widen_streams", "streams", streams), axis=-2)


def merge_streams(x: ArrayLike) -> jax.Array:
    """[..., n, C] to [..., C], the sum of the streams."""
    return checks.tokens("merge_streams", "x", x, "n, C").sum(-2)


class HyperConnection(nnx.Module):
    """Takes the place of `x + layer(x)`, for `x` [..., streams, width].

    Each token's flattened streams are normalised and projected. With learned scales and biases,
    that gives the weights that feed the layer, spread its output and mix the streams. On equal
    streams it starts close to the plain residual connection.

    Args:
        layer: maps [..., width] to the same shape, its own norm included. Beside float32 streams
            it may give 16 bits. If it returns a tuple, the first item is that output and the
            others are handed on.
        num_iters: of `mhc.sinkhorn_knopp`.
        implementation: as for the functions of `jax_rwkv.mhc`.
    """

    def __init__(
        self,
        layer: Callable[..., Any],
        width: int,
        streams: int = 4,
        *,
        num_iters: int = 20,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(layer, Block):
            warnings.warn(
                f"HyperConnection: {layer._name} adds its input to its output, so the residual is "
                "doubled. Wrap a TimeMix and a ChannelMix, each after a norm; see docs/layers.md.",
                stacklevel=1,  # Flax's metaclass stands between here and the caller.
            )
        self.layer = layer
        self.width = checks.count("HyperConnection", "width", width)
        self.streams = n = checks.count("HyperConnection", "streams", streams)
        self.num_iters = checks.count("HyperConnection", "num_iters", num_iters)
        self.implementation = implementation
        param_dtype = float_dtype(param_dtype, "param_dtype")
        numerics = Numerics(param_dtype, param_dtype)
        # The columns, scales and biases are those of h_pre, h_post and h_res, in that order.
        self.projection = numerics.matrix(
            n * width, n * (n + 2), jax.nn.initializers.lecun_normal(), rngs
        )
        self.scales = numerics.constant(np.full(3, _INITIAL_SCALE))
        share = min(1 / n, 0.99)  # A sigmoid never reaches 1.
        pre, res = np.full(n, math.log(share / (1 - share))), _OFF_DIAGONAL_LOGIT * (1 - np.eye(n))
        self.bias = numerics.constant(np.concatenate([pre, np.zeros(n), res.ravel()]))

    def __call__(self, x: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        """The new streams. Further arguments go to the layer."""
        x = checks.tokens("HyperConnection", "x", x, "streams, width")
        if x.shape[-2:] != (self.streams, self.width):
            raise ValueError(
                f"HyperConnection: x must be [..., {self.streams}, {self.width}]; got {x.shape}. "
                "Make the streams with widen_streams."
            )
        pre, post, res = self._raw_weights(x)
        inputs, h_post, h_res = mhc.pre_op(
            x, pre, post, res, self.num_iters, implementation=self.implementation
        )
        result = self.layer(inputs, *args, **kwargs)
        y, *others = result if isinstance(result, tuple) else (result,)
        if y.dtype.name in ("bfloat16", "float16") and x.dtype == jnp.float32:
            y = y.astype(x.dtype)
        x = mhc.post_op(y, x, h_post, h_res, implementation=self.implementation)
        return (x, *others) if isinstance(result, tuple) else x

    def _raw_weights(self, x: jax.Array) -> list[jax.Array]:
        n, wide = self.streams, checks.state_dtype(x.dtype)
        normed = mhc.rmsnorm(jax.lax.collapse(x, -2), implementation=self.implementation)
        projected = jnp.matmul(
            normed,
            self.projection[...].astype(x.dtype),
            precision=jax.lax.Precision.HIGHEST if x.dtype == wide else None,
            preferred_element_type=wide,
        )
        scales = self.scales[...].astype(wide)[np.repeat([0, 1, 2], [n, n, n * n])]
        scales, bias = (
            jax.lax.broadcast_to_rank(p, projected.ndim)
            for p in (scales, self.bias[...].astype(wide))
        )
        return jnp.split(scales * projected + bias, [n, 2 * n], axis=-1)
