"""RWKV-7's layers. Parameters have the official names and the official initial values."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import zeros
from jax.typing import ArrayLike

from jax_rwkv.nn import _layers
from jax_rwkv.nn._layers import Blueprint, StateT
from jax_rwkv.nn.common import HeadNorm, channels, orthogonal
from jax_rwkv.nn.sequence import BlockState, Flags, TimeMixState, weigh_previous, zero_padding
from jax_rwkv.ops.wkv7.api import wkv7, wkv7_step

__all__ = ["Block", "ChannelMix", "TimeMix"]

STRONGEST_LOG_DECAY = -float(np.exp(-0.5))
SMALLEST_KEY_NORM = 1e-12


def _unit_length(x: jax.Array) -> jax.Array:
    # Clamping the square, not the norm, keeps the gradient finite at 0.
    squared_norm = jnp.square(x).sum(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.maximum(squared_norm, SMALLEST_KEY_NORM**2))


class _HandsOnValues(_layers.Layer[StateT]):
    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike,
        state: StateT | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        *,
        v_first: jax.Array | None = None,
    ) -> tuple[jax.Array, StateT, jax.Array | None]:
        """As the other versions' call, but with a third result: the next layer's `v_first`.

        Each layer blends its values with the first layer's. For that one, `v_first` is None.
        """
        x, state, flags = self._checked(x, state, mask, reset)
        if v_first is not None:
            if v_first.shape != x.shape:
                raise ValueError(
                    f"{self._name}: v_first must be {x.shape} to match x; got {v_first.shape}."
                )
            v_first = zero_padding(v_first.astype(self.numerics.dtype), flags.mask)
        return self._advance(x, state, flags, v_first)


class TimeMix(_HandsOnValues[TimeMixState], _layers.TimeMix):
    """Linear attention whose state learns by a generalised delta rule."""

    version = 7

    def _create(self, plan: Blueprint) -> None:
        width, numerics, rngs = self.width, self.numerics, plan.rngs
        self.head_size = head_size = plan.sizes["head_size"]
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (
            numerics.constant(1 - plan.current_share(exponent * plan.falling))
            for exponent in (0.2, 0.9, 0.7, 0.7, 0.9, 0.2)
        )

        ramp = plan.ramp
        across_head = np.tile(np.linspace(-1, 1, head_size), width // head_size)
        zigzag = across_head * np.abs(across_head)
        self.w0 = numerics.constant(-5.5 + 6 * ramp ** (1 + plan.rising**0.3) + 2.5 * zigzag)
        self.a0 = numerics.constant(-0.19 + 0.3 * zigzag + 0.4 * (ramp - 0.5))
        # The first block never uses v0, v1 and v2. It has them, as in the official trainer.
        self.v0 = numerics.constant(0.73 - 0.4 * (ramp - 0.5))
        self.k_k = numerics.constant(0.71 - 0.1 * (ramp - 0.5))
        self.k_a = numerics.constant(np.full(width, 1.02))
        self.r_k = numerics.constant(np.full((width // head_size, head_size), -0.04))

        ranks = [plan.sizes[f"{name}_rank"] for name in ("decay", "rate", "value", "gate")]
        self.w1, self.a1, self.v1, self.g1 = (
            numerics.matrix(width, rank, zeros, rngs) for rank in ranks
        )
        self.w2, self.a2, self.v2, self.g2 = (
            numerics.matrix(rank, width, orthogonal(0.1), rngs) for rank in ranks
        )
        self.receptance = numerics.linear(width, width, orthogonal(1.0), rngs)
        self.key = numerics.linear(width, width, orthogonal(0.1), rngs)
        self.value = numerics.linear(width, width, orthogonal(1.0), rngs)
        self.output = numerics.linear(width, width, zeros, rngs)
        self.ln_x = HeadNorm(width, numerics, plan.head_norm_scale)

    def _mix(
        self,
        x: jax.Array,
        previous: jax.Array,
        state: jax.Array,
        flags: Flags,
        v_first: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        dtype, matmul = self.numerics.dtype, self.numerics.matmul
        xr, xw, xk, xv, xa, xg = (
            weigh_previous(x, previous, share)
            for share in (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        )

        def sigmoid_gate(
            bias: nnx.Param[jax.Array], hidden: jax.Array, up: nnx.Param[jax.Array]
        ) -> jax.Array:
            return jax.nn.sigmoid(channels(bias) + matmul(hidden, up).astype(jnp.float32))

        r, k, v = self.receptance(xr), self.key(xk).astype(jnp.float32), self.value(xv)
        decay = sigmoid_gate(self.w0, jnp.tanh(matmul(xw, self.w1)), self.w2)
        rate = sigmoid_gate(self.a0, matmul(xa, self.a1), self.a2)
        gate = matmul(jax.nn.sigmoid(matmul(xg, self.g1)), self.g2)
        if v_first is None:
            v_first = v
        else:
            v += (v_first - v) * sigmoid_gate(self.v0, matmul(xv, self.v1), self.v2).astype(dtype)

        heads = self._split_heads
        kk = _unit_length(heads(k * channels(self.k_k)))
        k = heads(k * (1 + (rate - 1) * channels(self.k_a)))
        r, v = heads(r), heads(v)
        log_decay = heads(zero_padding(STRONGEST_LOG_DECAY * decay, flags.mask))
        a, b = (-kk).astype(dtype), (kk * heads(rate)).astype(dtype)
        inputs = r, log_decay, k.astype(dtype), v, a, b
        y, state = self._recur(wkv7, wkv7_step, inputs, state, flags)

        score = (r.astype(jnp.float32) * k * channels(self.r_k)).sum(-1, keepdims=True)
        bonus = jax.lax.collapse(score * v.astype(jnp.float32), 2)
        return self.output((self.ln_x(y) + bonus).astype(dtype) * gate), state, v_first


class ChannelMix(_layers.ChannelMix):
    """A squared-ReLU feed-forward layer on shifted tokens."""

    version = 7

    def _create(self, plan: Blueprint) -> None:
        hidden, numerics = plan.sizes["ffn_width"], self.numerics
        self.x_k = numerics.constant(1 - plan.current_share(plan.falling**4))
        self.key = numerics.linear(self.width, hidden, orthogonal(1.0), plan.rngs)
        self.value = numerics.linear(hidden, self.width, zeros, plan.rngs)

    def _mix(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        return self.value(jnp.square(jax.nn.relu(self.key(weigh_previous(x, previous, self.x_k)))))


class Block(_HandsOnValues[BlockState], _layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 7
    _parts = TimeMix, ChannelMix
