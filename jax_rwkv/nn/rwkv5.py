"""RWKV-5.2's layers. Parameters have the official names."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_rwkv import wkv5, wkv6_step
from jax_rwkv.nn import _gated, _layers
from jax_rwkv.nn._layers import Blueprint
from jax_rwkv.nn._sequence import Flags

__all__ = ["Block", "ChannelMix", "TimeMix"]


class TimeMix(_gated.GatedTimeMix):
    """Linear attention with a learned decay per channel."""

    version = 5

    def _create(self, plan: Blueprint) -> None:
        super()._create(plan)
        key, value, receptance = _gated.initial_shares(plan)
        self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g = map(
            self.numerics.constant, (key, value, receptance, receptance)
        )
        decay = -6 + 5 * _gated.decay_curve(plan)
        self.time_decay = self.numerics.constant(decay.reshape(-1, self.head_size))

    def _mix(
        self, x: jax.Array, previous: jax.Array, state: jax.Array, flags: Flags, v_first: Any
    ) -> tuple[jax.Array, jax.Array, None]:
        xk, xv, xr, xg = (
            _gated.weigh_current(x, previous, share)
            for share in (self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g)
        )
        log_decay = -jnp.exp(self.time_decay[...].astype(jnp.float32))
        u = self.time_faaaa[...].astype(jnp.float32)

        def step(r: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> Any:
            # RWKV-6's step takes a decay per row, which lets a padded row keep its state.
            real = True if flags.mask is None else flags.mask[..., None]
            per_row = jnp.broadcast_to(jnp.where(real, log_decay[None], 0), r.shape)
            return wkv6_step(r, per_row, k, v, u, **options)

        y, state = self._recur(
            lambda r, k, v, **options: wkv5(r, log_decay, k, v, u, **options),
            step,
            self._project(xr, xk, xv),
            state,
            flags,
        )
        return self._gated_output(y, xg), state, None


class ChannelMix(_gated.CurrentShareChannelMix):
    """A gated, squared-ReLU feed-forward layer on shifted tokens."""

    version = 5


class Block(_layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 5
    _parts = TimeMix, ChannelMix
