"""The parts that RWKV-4, 5 and 6 share."""

import jax
import numpy as np
from flax import nnx
from jax.nn.initializers import zeros

from jax_rwkv.nn import _layers
from jax_rwkv.nn._layers import Blueprint
from jax_rwkv.nn._numerics import HeadNorm, channels, orthogonal
from jax_rwkv.ops.squared_relu import squared_relu


def weigh_current(x: jax.Array, previous: jax.Array, share: nnx.Param[jax.Array]) -> jax.Array:
    """The token shift of RWKV-4 and 5, whose parameters are the current token's share."""
    return previous + (x - previous) * channels(share, x.dtype)


def initial_shares(plan: Blueprint) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The current token's share in the time mix's key, value and receptance."""
    share = plan.current_share(plan.falling)
    return share, share + 0.3 * plan.rising, plan.current_share(0.5 * plan.falling)


def decay_curve(plan: Blueprint) -> np.ndarray:
    curve: np.ndarray = plan.ramp ** (0.7 + 1.3 * plan.rising)
    return curve


def zigzag(width: int) -> np.ndarray:
    return np.resize([0.0, 1.0, -1.0], width)


class GatedChannelMix(_layers.ChannelMix):
    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return {"ffn_width": 32 * max(1, 7 * width // 64)}

    def _key_gain(self, hidden: int) -> float:
        return 1.0

    def _create(self, plan: Blueprint) -> None:
        width, hidden, linear = self.width, plan.sizes["ffn_width"], self.numerics.linear
        self.key = linear(width, hidden, orthogonal(self._key_gain(hidden)), plan.rngs)
        self.receptance = linear(width, width, zeros, plan.rngs)
        self.value = linear(hidden, width, zeros, plan.rngs, self.numerics.in_range)

    def _project(self, xk: jax.Array, xr: jax.Array) -> jax.Array:
        hidden = squared_relu(self.key(xk))
        return jax.nn.sigmoid(self.receptance(xr)) * self.value(hidden)


class CurrentShareChannelMix(GatedChannelMix):
    def _create(self, plan: Blueprint) -> None:
        super()._create(plan)
        self.time_mix_k = self.numerics.constant(plan.current_share(plan.falling))
        self.time_mix_r = self.numerics.constant(plan.current_share(plan.falling))

    def _mix(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        return self._project(
            weigh_current(x, previous, self.time_mix_k), weigh_current(x, previous, self.time_mix_r)
        )


class GatedTimeMix(_layers.TimeMix):
    """RWKV-5's and RWKV-6's time mix, but for the token shift and the decay."""

    _tuned_state_name = "time_state"

    def _create(self, plan: Blueprint) -> None:
        width, numerics = self.width, self.numerics
        self.head_size = plan.sizes["head_size"]
        bonus = plan.rising * (1 - plan.ramp) + 0.1 * zigzag(width)
        self.time_faaaa = numerics.constant(bonus.reshape(-1, self.head_size))
        # The WKV op's result has the dtype of these three, and is of any size until its norm.
        self.receptance, self.key, self.value = (
            numerics.linear(width, width, orthogonal(gain), plan.rngs, numerics.in_range)
            for gain in (1.0, 0.1, 1.0)
        )
        self.gate = numerics.linear(width, width, orthogonal(0.1), plan.rngs)
        self.output = numerics.linear(width, width, zeros, plan.rngs, numerics.in_range)
        self.ln_x = HeadNorm(width, numerics, plan.head_norm_scale)

    def _wkv_from(self, tuned: jax.Array) -> jax.Array:
        return tuned.mT  # The official time_state is indexed [value, key].

    def _project(self, xr: jax.Array, xk: jax.Array, xv: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(map(self._split_heads, (self.receptance(xr), self.key(xk), self.value(xv))))

    def _gated_output(self, y: jax.Array, xg: jax.Array) -> jax.Array:
        return self.output(self.ln_x(y).astype(xg.dtype) * jax.nn.silu(self.gate(xg)))
