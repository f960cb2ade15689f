"""RWKV-6's layers. Parameters have the official names."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import zeros

from jax_rwkv import wkv6, wkv6_step
from jax_rwkv._binding import sums_dtype
from jax_rwkv.nn import _gated, _layers
from jax_rwkv.nn._layers import Blueprint, LogicalAxes
from jax_rwkv.nn._numerics import channels, uniform
from jax_rwkv.nn._sequence import Flags, weigh_previous, zero_padding

__all__ = ["Block", "ChannelMix", "TimeMix"]

NUM_SHIFTS = 5  # For w, k, v, r and g, in that order.
LOW_RANK_RANGE = 0.01


class TimeMix(_gated.GatedTimeMix):
    """Linear attention whose decay and token shifts depend on the input."""

    version = 6
    logical_axes: ClassVar[LogicalAxes] = {
        **_gated.GatedTimeMix.logical_axes,
        **dict.fromkeys(("time_maa_w1", "time_decay_w1"), ("embed", "rank")),
        "time_maa_w2": (None, "rank", "embed"),
        "time_decay_w2": ("rank", "heads"),
    }

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        rank = 32 if width < 4096 else 64  # As in the released models.
        return super().official_sizes(width) | {"mix_rank": rank, "decay_rank": 2 * rank}

    def _create(self, plan: Blueprint) -> None:
        super()._create(plan)
        width, numerics, rngs = self.width, self.numerics, plan.rngs
        key, value, receptance = (1 - share for share in _gated.initial_shares(plan))
        self.time_maa_x, self.time_maa_w, self.time_maa_k = map(numerics.constant, [key] * 3)
        self.time_maa_v = numerics.constant(value)
        self.time_maa_r, self.time_maa_g = map(numerics.constant, [receptance] * 2)
        self.time_decay = numerics.constant(-6 + 5 * _gated.decay_curve(plan))

        mix_rank, decay_rank = plan.sizes["mix_rank"], plan.sizes["decay_rank"]
        small = uniform(LOW_RANK_RANGE)
        self.time_maa_w1 = numerics.matrix(width, NUM_SHIFTS * mix_rank, zeros, rngs)
        self.time_maa_w2 = nnx.Param(
            small(rngs.params(), (NUM_SHIFTS, mix_rank, width), numerics.param_dtype)
        )
        self.time_decay_w1 = numerics.matrix(width, decay_rank, zeros, rngs)
        self.time_decay_w2 = numerics.matrix(decay_rank, width, small, rngs)

    def _mix(
        self, x: jax.Array, previous: jax.Array, state: jax.Array, flags: Flags, v_first: Any
    ) -> tuple[jax.Array, jax.Array, None]:
        matmul = self.numerics.matmul
        hidden = jnp.tanh(matmul(weigh_previous(x, previous, self.time_maa_x), self.time_maa_w1))
        offsets = jnp.einsum(
            "btsr,src->sbtc",
            hidden.reshape(*x.shape[:2], *self.time_maa_w2.shape[:2]),
            self.time_maa_w2[...].astype(x.dtype),
            precision=self.numerics.precision,
            preferred_element_type=sums_dtype(x.dtype),
        ).astype(x.dtype)
        shares = self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g
        xw, xk, xv, xr, xg = (
            x + (previous - x) * (channels(share, x.dtype) + offset)
            for share, offset in zip(shares, jnp.unstack(offsets), strict=True)
        )

        decay_offset = matmul(jnp.tanh(matmul(xw, self.time_decay_w1)), self.time_decay_w2)
        log_decay = -jnp.exp(channels(self.time_decay) + decay_offset.astype(jnp.float32))
        r, k, v = self._project(xr, xk, xv)
        u = self.time_faaaa[...].astype(jnp.float32)
        y, state = self._recur(
            functools.partial(wkv6, u=u),
            functools.partial(wkv6_step, u=u),
            (r, self._split_heads(zero_padding(log_decay, flags.mask)), k, v),
            state,
            flags,
        )
        return self._gated_output(y, xg), state, None


class ChannelMix(_gated.GatedChannelMix):
    """A gated, squared-ReLU feed-forward layer on shifted tokens."""

    version = 6

    def _create(self, plan: Blueprint) -> None:
        super()._create(plan)
        self.time_maa_k = self.numerics.constant(1 - plan.current_share(plan.falling**3))
        self.time_maa_r = self.numerics.constant(1 - plan.current_share(plan.falling**3))

    def _mix(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        return self._project(
            weigh_previous(x, previous, self.time_maa_k),
            weigh_previous(x, previous, self.time_maa_r),
        )


class Block(_layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 6
    _parts = TimeMix, ChannelMix
