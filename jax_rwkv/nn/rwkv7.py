"""RWKV-7's layers. Parameters have the official names and the official initial values."""

import math
import warnings
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import zeros
from jax.typing import ArrayLike

from jax_rwkv import wkv7, wkv7_step
from jax_rwkv.nn import _layers, _rwkv7_decoding
from jax_rwkv.nn._layers import Blueprint, LogicalAxes, StateT
from jax_rwkv.nn._numerics import HeadNorm, LayerNorm, orthogonal, squared_relu
from jax_rwkv.nn._sequence import BlockState, Flags, TimeMixState, weigh_previous, zero_padding
from jax_rwkv.ops import rwkv7_block as fused

__all__ = ["Block", "ChannelMix", "TimeMix"]

RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}


class _ValueResidualLayer(_layers.Layer[StateT]):
    hands_on_values = True
    _is_first: bool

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
        if v_first is None and not self._is_first:
            warnings.warn(
                f"{self._name}: this is not layer 0, but without v_first it runs as if it were. "
                "Pass the third result of the layer before it as v_first=.",
                stacklevel=2,
            )
        if v_first is not None:
            if v_first.shape != x.shape:
                raise ValueError(
                    f"{self._name}: v_first must be {x.shape} to match x; got {v_first.shape}."
                )
            v_first = zero_padding(v_first.astype(self.numerics.dtype), flags.mask)
        return self._advance(x, state, flags, v_first)


class TimeMix(_ValueResidualLayer[TimeMixState], _layers.TimeMix):
    """Linear attention whose state learns by a generalised delta rule."""

    version = 7
    logical_axes: ClassVar[LogicalAxes] = {
        **_layers.TimeMix.logical_axes,
        **dict.fromkeys(("w1", "a1", "v1", "g1"), ("embed", "rank")),
        **dict.fromkeys(("w2", "a2", "v2", "g2"), ("rank", "heads")),
    }

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return super().official_sizes(width) | {
            name: 32 * max(1, round(factor * math.sqrt(width) / 32))
            for name, factor in RANK_FACTORS.items()
        }

    def _create(self, plan: Blueprint) -> None:
        width, numerics, rngs = self.width, self.numerics, plan.rngs
        self._is_first = plan.layer == 0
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
        mixes = [weigh_previous(x, previous, share) for share in self._shares]
        return self._attend(mixes, state, flags, v_first)

    @property
    def _shares(self) -> list[nnx.Param[jax.Array]]:
        return [self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g]

    def _attend(
        self, mixes: Sequence[jax.Array], state: jax.Array, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        xr, xw, xk, xv, xa, xg = mixes
        heads, implementation = self._split_heads, self.implementation

        def per_head(*parameters: nnx.Param[jax.Array]) -> list[jax.Array]:
            return [p[...].reshape(-1, self.head_size) for p in parameters]

        def low_rank(
            inputs: Sequence[jax.Array], matrices: Sequence[nnx.Param[jax.Array]], activations: str
        ) -> list[jax.Array]:
            count = 3 if v_first is None else 4  # The first block blends no values.
            weights = [matrix[...].astype(self.numerics.dtype) for matrix in matrices[:count]]
            return fused.products(
                inputs[:count], weights, activations[:count], implementation=implementation
            )

        hidden = low_rank((xw, xa, xg, xv), (self.w1, self.a1, self.g1, self.v1), "tnsn")
        decay, rate, gate, *blend = low_rank(hidden, (self.w2, self.a2, self.g2, self.v2), "nnnn")
        r, k, own_v = self.receptance(xr), self.key(xk), self.value(xv)
        blending = [None, None] if v_first is None else [v_first, *blend]
        *inputs, score = fused.gates(
            jax.tree.map(heads, [r, k, own_v, decay, rate, *blending]),
            flags.mask,
            per_head(self.w0, self.a0, self.v0, self.k_k, self.k_a, self.r_k),
            implementation=implementation,
        )
        y, state = self._recur(wkv7, wkv7_step, (heads(r), *inputs), state, flags)
        norm = per_head(self.ln_x.scale, self.ln_x.bias)
        y = fused.output(y, inputs[2], heads(gate), score, norm, implementation=implementation)
        return self.output(jax.lax.collapse(y, 2)), state, own_v if v_first is None else v_first


class ChannelMix(_layers.ChannelMix):
    """A squared-ReLU feed-forward layer on shifted tokens."""

    version = 7

    def _create(self, plan: Blueprint) -> None:
        hidden, numerics = plan.sizes["ffn_width"], self.numerics
        self.x_k = numerics.constant(1 - plan.current_share(plan.falling**4))
        self.key = numerics.linear(self.width, hidden, orthogonal(1.0), plan.rngs)
        self.value = numerics.linear(hidden, self.width, zeros, plan.rngs)

    def _mix(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        return self._feed_forward(weigh_previous(x, previous, self.x_k))

    def _feed_forward(self, mix: jax.Array) -> jax.Array:
        return self.value(squared_relu(self.key(mix)))


class Block(_ValueResidualLayer[BlockState], _layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 7
    _parts = TimeMix, ChannelMix
    _decode = staticmethod(_rwkv7_decoding.decode)
    att: TimeMix
    ffn: ChannelMix

    @property
    def _is_first(self) -> bool:  # type: ignore[override]
        return self.att._is_first

    def _advance(
        self, x: jax.Array, state: BlockState, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, BlockState, jax.Array | None]:
        """As in the other versions, but each norm is fused with the shift and mixes after it."""

        def norm_and_mix(
            norm: LayerNorm,
            shares: Sequence[nnx.Param[jax.Array]],
            update: jax.Array | None,
            carried: jax.Array,
        ) -> list[jax.Array]:
            return fused.norm_and_mix(
                x.astype(jnp.float32),
                update,
                carried,
                flags.mask,
                flags.reset,
                [p[...] for p in (norm.scale, norm.bias, *shares)],
                dtype=self.numerics.dtype,
                implementation=self.implementation,
            )

        time_shift, *mixes = norm_and_mix(self.ln1, self.att._shares, None, state.time_shift)

        update, wkv, v_first = self.att._attend(mixes, state.wkv, flags, v_first)
        shift, mix, total = norm_and_mix(self.ln2, [self.ffn.x_k], update, state.channel_shift)
        total += self.ffn._feed_forward(mix).astype(total.dtype)
        after = BlockState(time_shift, wkv, shift)
        return zero_padding(total, flags.mask).astype(x.dtype), after, v_first
