"""The RWKV-7 block. Parameters have the official names and the official initial values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import zeros

from jax_rwkv.nn.common import HeadNorm, LayerNorm, Numerics, channels, orthogonal
from jax_rwkv.nn.sequence import BlockState, token_shift, zero_padding
from jax_rwkv.ops._dispatch import Implementation
from jax_rwkv.ops.wkv7.api import wkv7, wkv7_step

STRONGEST_LOG_DECAY = -float(np.exp(-0.5))
SMALLEST_KEY_NORM = 1e-12


class Ranks(NamedTuple):
    """Inner sizes of the time mix's four low-rank products."""

    decay: int
    rate: int
    value: int
    gate: int


class Depth(NamedTuple):
    """Where a block stands in the network, which its initial values depend on."""

    layer: int
    num_layers: int

    @property
    def falling(self) -> float:
        return 1 - self.layer / self.num_layers

    @property
    def rising(self) -> float:
        return self.layer / max(self.num_layers - 1, 1)


def _initial_mix(width: int, exponent: float, numerics: Numerics) -> nnx.Param[jax.Array]:
    return numerics.constant(1 - (np.arange(width) / width) ** exponent)


def _unit_length(x: jax.Array) -> jax.Array:
    # Clamping the square, not the norm, keeps the gradient finite at 0.
    squared_norm = jnp.square(x).sum(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.maximum(squared_norm, SMALLEST_KEY_NORM**2))


class TimeMix(nnx.Module):
    def __init__(
        self,
        width: int,
        head_size: int,
        ranks: Ranks,
        depth: Depth,
        numerics: Numerics,
        implementation: Implementation | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_size = head_size
        self.numerics = numerics
        self.implementation = implementation

        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (
            _initial_mix(width, exponent * depth.falling, numerics)
            for exponent in (0.2, 0.9, 0.7, 0.7, 0.9, 0.2)
        )

        ramp = np.linspace(0, 1, width)
        across_head = np.tile(np.linspace(-1, 1, head_size), width // head_size)
        zigzag = across_head * np.abs(across_head)
        self.w0 = numerics.constant(-5.5 + 6 * ramp ** (1 + depth.rising**0.3) + 2.5 * zigzag)
        self.a0 = numerics.constant(-0.19 + 0.3 * zigzag + 0.4 * (ramp - 0.5))
        # The first block never uses v0, v1 and v2. It has them, as in the official trainer.
        self.v0 = numerics.constant(0.73 - 0.4 * (ramp - 0.5))
        self.k_k = numerics.constant(0.71 - 0.1 * (ramp - 0.5))
        self.k_a = numerics.constant(np.full(width, 1.02))
        self.r_k = numerics.constant(np.full((width // head_size, head_size), -0.04))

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
        self.ln_x = HeadNorm(width, numerics, ((depth.layer + 1) / depth.num_layers) ** 0.7)

    def __call__(
        self,
        x: jax.Array,
        previous: jax.Array,
        v_first: jax.Array | None,
        state: jax.Array,
        mask: jax.Array | None,
        reset: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the output, the first block's values (`v_first` is None there) and the state."""
        dtype, matmul = self.numerics.dtype, self.numerics.matmul
        xr, xw, xk, xv, xa, xg = (
            x + (previous - x) * channels(mix, dtype)
            for mix in (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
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
        log_decay = heads(zero_padding(STRONGEST_LOG_DECAY * decay, mask))
        a, b = (-kk).astype(dtype), (kk * heads(rate)).astype(dtype)
        y, state = self._recur((r, log_decay, k.astype(dtype), v, a, b), state, mask, reset)

        score = (r.astype(jnp.float32) * k * channels(self.r_k)).sum(-1, keepdims=True)
        bonus = jax.lax.collapse(score * v.astype(jnp.float32), 2)
        return self.output((self.ln_x(y) + bonus).astype(dtype) * gate), v_first, state

    def _split_heads(self, x: jax.Array) -> jax.Array:
        batch, time, width = x.shape
        return x.reshape(batch, time, width // self.head_size, self.head_size)

    def _recur(
        self,
        inputs: tuple[jax.Array, ...],
        state: jax.Array,
        mask: jax.Array | None,
        reset: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        if inputs[0].shape[1] != 1:
            r, log_decay, k, v, a, b = inputs
            return wkv7(
                r, log_decay, k, v, a, b, state,
                mask=mask, reset=reset, implementation=self.implementation,
            )  # fmt: skip
        # The step needs no mask: a pad has k = a = b = log_decay = 0, which leaves the state as is.
        r, log_decay, k, v, a, b = (x[:, 0] for x in inputs)
        y, state = wkv7_step(
            r, log_decay, k, v, a, b, state,
            reset=None if reset is None else reset[:, 0], implementation=self.implementation,
        )  # fmt: skip
        return y[:, None], state


class ChannelMix(nnx.Module):
    def __init__(
        self, width: int, ffn_width: int, depth: Depth, numerics: Numerics, rngs: nnx.Rngs
    ) -> None:
        self.x_k = _initial_mix(width, depth.falling**4, numerics)
        self.key = numerics.linear(width, ffn_width, orthogonal(1.0), rngs)
        self.value = numerics.linear(ffn_width, width, zeros, rngs)

    def __call__(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        xk = x + (previous - x) * channels(self.x_k, x.dtype)
        return self.value(jnp.square(jax.nn.relu(self.key(xk))))


class Block(nnx.Module):
    """Adds a time mix and a channel mix to the float32 residual stream `x` [B, T, C]."""

    def __init__(self, width: int, att: TimeMix, ffn: ChannelMix, numerics: Numerics) -> None:
        self.dtype = numerics.dtype
        self.ln1 = LayerNorm(width, numerics)
        self.att = att
        self.ln2 = LayerNorm(width, numerics)
        self.ffn = ffn

    def __call__(
        self,
        x: jax.Array,
        v_first: jax.Array | None,
        state: BlockState,
        mask: jax.Array | None,
        reset: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, BlockState]:
        if mask is not None and reset is not None:
            reset &= mask

        normed = zero_padding(self.ln1(x).astype(self.dtype), mask)
        previous, time_shift = token_shift(normed, state.time_shift, mask, reset)
        update, v_first, wkv = self.att(normed, previous, v_first, state.wkv, mask, reset)
        x += zero_padding(update, mask).astype(jnp.float32)

        normed = zero_padding(self.ln2(x).astype(self.dtype), mask)
        previous, channel_shift = token_shift(normed, state.channel_shift, mask, reset)
        x += self.ffn(normed, previous).astype(jnp.float32)
        return x, v_first, BlockState(time_shift, wkv, channel_shift)
