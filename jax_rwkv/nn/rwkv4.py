"""RWKV-4's layers. Parameters have the official names."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import zeros

from jax_rwkv import wkv4, wkv4_step
from jax_rwkv.nn import _gated, _layers
from jax_rwkv.nn._layers import Blueprint
from jax_rwkv.nn._numerics import orthogonal
from jax_rwkv.nn._sequence import Flags

__all__ = ["Block", "ChannelMix", "TimeMix"]

EMPTY_STATE = np.array([0, 0, -1e38], np.float32)


class TimeMix(_layers.TimeMix):
    """A gated, exponentially weighted mean of values, per channel."""

    version = 4

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return {}

    def _create(self, plan: Blueprint) -> None:
        width, numerics = self.width, self.numerics
        self.time_mix_k, self.time_mix_v, self.time_mix_r = map(
            numerics.constant, _gated.initial_shares(plan)
        )
        self.time_decay = numerics.constant(-5 + 8 * _gated.decay_curve(plan))
        self.time_first = numerics.constant(np.log(0.3) + 0.5 * _gated.zigzag(width))
        self.receptance, self.key, self.value = (
            numerics.linear(width, width, initialise, plan.rngs)
            for initialise in (zeros, zeros, orthogonal(1.0))
        )
        self.output = numerics.linear(width, width, zeros, plan.rngs, numerics.in_range)

    def _empty_wkv(self, batch_size: int) -> jax.Array:
        return jnp.broadcast_to(EMPTY_STATE[:, None], (batch_size, 3, self.width))

    def _untuned(self) -> jax.Array:
        # A value and the logarithm of its weight. The empty state's weight, 0, has no gradient.
        return jnp.zeros((2, self.width), jnp.float32)

    def _wkv_from(self, tuned: jax.Array) -> jax.Array:
        value, log_weight = tuned
        return jnp.stack([value, jnp.ones_like(value), log_weight])

    def _mix(
        self, x: jax.Array, previous: jax.Array, state: jax.Array, flags: Flags, v_first: Any
    ) -> tuple[jax.Array, jax.Array, None]:
        xk, xv, xr = (
            _gated.weigh_current(x, previous, share)
            for share in (self.time_mix_k, self.time_mix_v, self.time_mix_r)
        )
        log_decay = -jnp.exp(self.time_decay[...].astype(jnp.float32))
        u = self.time_first[...].astype(jnp.float32)
        y, after = self._recur(
            lambda k, v, **options: wkv4(log_decay, k, v, u, **options),
            lambda k, v, **options: wkv4_step(log_decay, k, v, u, **options),
            (self.key(xk), self.value(xv)),
            state,
            flags,
        )
        # Here a pad's key of 0 does change the state, unless its slot is idle.
        if x.shape[1] == 1 and flags.mask is not None and flags.slots is None:
            after = jnp.where(flags.mask[..., None], after, state)
        return self.output(jax.nn.sigmoid(self.receptance(xr)) * y), after, None


class ChannelMix(_gated.CurrentShareChannelMix):
    """A gated, squared-ReLU feed-forward layer on shifted tokens."""

    version = 4

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return {"ffn_width": 4 * width}

    def _key_gain(self, hidden: int) -> float:
        return math.sqrt(max(hidden / self.width, 1))


class Block(_layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 4
    _parts = TimeMix, ChannelMix
