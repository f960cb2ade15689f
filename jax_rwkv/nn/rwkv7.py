"""RWKV-7's layers. Parameters have the official names and the official initial values."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import zeros
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv import wkv7, wkv7_step
from jax_rwkv.nn import _layers, _rwkv7_decoding
from jax_rwkv.nn._layers import Blueprint, LogicalAxes, StateT
from jax_rwkv.nn._linear import is_dense
from jax_rwkv.nn._numerics import HeadNorm, LayerNorm, orthogonal
from jax_rwkv.nn._sequence import (
    BlockState,
    Flags,
    TimeMixState,
    weigh_previous,
    zero_padding,
)
from jax_rwkv.ops import rwkv7_block as fused
from jax_rwkv.ops.rwkv7_block import Stream
from jax_rwkv.ops.squared_relu import feed_forward, squared_relu

__all__ = ["Block", "ChannelMix", "TimeMix"]

RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}
# The low-rank paths, by the letter in their parameters' names, with what stands between their two
# products: the decay's, the rate's, the gate's and that of the blend with `v_first`.
LOW_RANK: dict[str, fused.Activation] = {"w": "tanh", "a": "none", "g": "sigmoid", "v": "none"}
# Tokens for each channel. With fewer, joining the paths' matrices costs more than their mixes do.
TO_JOIN = 2

ByPath = Mapping[str, jax.Array]


def _paths(v_first: jax.Array | None) -> list[str]:
    return [path for path in LOW_RANK if path != "v" or v_first is not None]


@jax.custom_jvp
def _with_stored_cotangent(x: jax.Array) -> jax.Array:
    """x. XLA would otherwise compute its cotangent anew for each use, in slow kernels."""
    return x


_with_stored_cotangent.defjvps(lambda tangent, *_: jax.lax.optimization_barrier(tangent))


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
        mixes = {name: weigh_previous(x, previous, self._share(name)) for name in "rwkvag"}
        return self._attend(mixes, self._narrow(mixes, _paths(v_first)), state, flags, v_first)

    def _share(self, name: str) -> nnx.Param[jax.Array]:
        share: nnx.Param[jax.Array] = getattr(self, f"x_{name}")
        return share

    def _factors(self, paths: Iterable[str], side: int, dtype: DTypeLike) -> ByPath:
        return {path: getattr(self, f"{path}{side}")[...].astype(dtype) for path in paths}

    def _narrow(self, mixes: ByPath, paths: Sequence[str]) -> ByPath:
        """The first product of each low-rank path, activated."""
        hidden = fused.products(
            [mixes[path] for path in paths],
            list(self._factors(paths, 1, self.numerics.dtype).values()),
            [LOW_RANK[path] for path in paths],
            implementation=self.implementation,
        )
        return dict(zip(paths, hidden, strict=True))

    def _narrow_unmixed(
        self,
        standard: jax.Array,
        norm: LayerNorm,
        carried: jax.Array,
        flags: Flags,
        paths: Sequence[str],
    ) -> ByPath:
        """`_narrow` from the norm's standard tokens, in one product and without their mixes.

        A mix is linear, so the norm's scale and the shares go into the matrices, and the shift
        acts on the narrow results: mix @ W = x @ (W - share W) + shift(x @ (share W)).
        """
        numerics, matrices = self.numerics, self._factors(paths, 1, jnp.float32)
        weighed = [self._share(p)[...].astype(jnp.float32)[:, None] * matrices[p] for p in paths]
        for_earlier = jnp.concatenate(weighed, axis=1)
        for_own = jnp.concatenate(list(matrices.values()), axis=1) - for_earlier
        both = jnp.concatenate([for_own, for_earlier], axis=1)
        scale, bias = (p[...].astype(jnp.float32)[:, None] for p in (norm.scale, norm.bias))
        products = jnp.split(numerics.matmul(standard, scale * both), 2, axis=-1)
        offsets = jnp.split((bias * both).sum(0)[None, None], 2, axis=-1)
        own, shared = (x + offset for x, offset in zip(products, offsets, strict=True))
        carried = numerics.matmul(carried, for_earlier)
        earlier, _ = fused.token_shift(shared, carried, flags.mask, flags.reset)
        joined = _with_stored_cotangent((own + earlier).astype(numerics.dtype))
        ends = np.cumsum([matrix.shape[1] for matrix in weighed])
        parts = jnp.split(joined, ends[:-1], axis=-1)
        return {p: fused.ACTIVATIONS[LOW_RANK[p]](x) for p, x in zip(paths, parts, strict=True)}

    def _attend(
        self,
        mixes: ByPath,
        hidden: ByPath,
        state: jax.Array,
        flags: Flags,
        v_first: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """From the mixes r, k and v, and the low-rank paths' `hidden` values."""
        heads, implementation = self._split_heads, self.implementation
        r, k, v = self.receptance(mixes["r"]), self.key(mixes["k"]), self.value(mixes["v"])
        matrices = self._factors(hidden, 2, self.numerics.dtype)

        def widen(paths: Sequence[str]) -> ByPath:
            inputs, factors = ([each[path] for path in paths] for each in (hidden, matrices))
            wide = fused.products(
                inputs, factors, ["none"] * len(paths), implementation=implementation
            )
            return dict(zip(paths, map(heads, wide), strict=True))

        def per_head(module: nnx.Module, *names: str) -> dict[str, jax.Array]:
            return {name: getattr(module, name)[...].reshape(-1, self.head_size) for name in names}

        # One token's products share a launch. A sequence's are as large as any activation and
        # cheap to compute again, so they stand inside the checkpoints, where there are any.
        at_once = widen(list(hidden)) if r.shape[1] == 1 else None

        def gate_operands() -> fused.GateOperands:
            wide = at_once or widen([path for path in hidden if path != "g"])
            return fused.GateOperands(
                r=heads(r),
                k=heads(k),
                v=heads(v),
                decay=wide["w"],
                rate=wide["a"],
                v_first=None if v_first is None else heads(v_first),
                blend=wide.get("v"),
                mask=flags.mask,
                **per_head(self, "w0", "a0", "v0", "k_k", "k_a", "r_k"),
            )

        @jax.checkpoint
        def gated(y: jax.Array, bonus_v: jax.Array, score: jax.Array) -> jax.Array:
            gate, norm = (at_once or widen(["g"]))["g"], per_head(self.ln_x, "scale", "bias")
            operands = fused.OutputOperands(y=y, v=bonus_v, gate=gate, score=score, **norm)
            factors = hidden["g"], matrices["g"]
            return fused.output(operands, gate_factors=factors, implementation=implementation)

        def output(*operands: jax.Array) -> jax.Array:
            return self.output(jax.lax.collapse(gated(*operands), 2))

        if fused.fuses_gates(heads(r), implementation):
            z = fused.gated_wkv7(gate_operands(), state, flags.reset, implementation=implementation)
            return output(z.y, z.bonus_v, z.score), z.state, jax.lax.collapse(z.v_first, 2)
        x = jax.checkpoint(lambda: fused.gates(gate_operands(), implementation=implementation))()
        y, state = self._recur(
            wkv7, wkv7_step, (x.r, x.log_decay, x.k, x.v, x.a, x.b), state, flags
        )
        return output(y, x.bonus_v, x.score), state, v if v_first is None else v_first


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
        if not (is_dense(self.key) and is_dense(self.value)):
            return self.value(squared_relu(self.key(mix)))
        x, key, value = (
            x[...].astype(self.numerics.dtype) for x in (mix, self.key.kernel, self.value.kernel)
        )
        y = feed_forward(x, key, value, self.implementation)
        return self.value(squared_relu(self.key(mix))) if y is None else y


class Block(_ValueResidualLayer[BlockState], _layers.Block):
    """Adds a time mix and a channel mix, each after a layer norm, to `x`."""

    version = 7
    takes_stream = True
    _parts = TimeMix, ChannelMix
    _decode = staticmethod(_rwkv7_decoding.decode)
    att: TimeMix
    ffn: ChannelMix

    @property
    def _is_first(self) -> bool:  # type: ignore[override]
        return self.att._is_first

    def _advance(
        self, x: Any, state: BlockState, flags: Flags, v_first: jax.Array | None
    ) -> tuple[Any, BlockState, jax.Array | None]:
        """As in the other versions, but each norm is fused with the shift and mixes after it."""
        if not isinstance(x, Stream):
            stream = Stream.of(x, self.numerics.dtype)
            stream, state, v_first = self._advance(stream, state, flags, v_first)
            return zero_padding(stream.total(), flags.mask).astype(x.dtype), state, v_first

        def norm_and_mix(
            stream: Stream,
            norm: LayerNorm,
            shares: Iterable[nnx.Param[jax.Array]],
            carried: jax.Array,
            with_standard: bool = False,
        ) -> fused.Mixed:
            operands = fused.MixOperands(
                rest=stream.rest,
                coarse=stream.coarse,
                carried=carried,
                mask=flags.mask,
                reset=flags.reset,
                scale=norm.scale[...],
                bias=norm.bias[...],
                shares=tuple(share[...] for share in shares),
            )
            return fused.norm_and_mix(
                operands,
                split_anew=norm is self.ln1,  # The two updates of a block can be rounded as one.
                with_standard=with_standard,
                implementation=self.implementation,
            )

        att, paths, (batch, time, width) = self.att, _paths(v_first), x.shape
        unmixed = isinstance(batch * time, int) and time > 1 and batch * time >= TO_JOIN * width
        names = "rkv" if unmixed else "rwkvag"
        first = norm_and_mix(x, self.ln1, map(att._share, names), state.time_shift, unmixed)
        mixes = dict(zip(names, first.mixes, strict=True))
        if first.standard is None:
            hidden = att._narrow(mixes, paths)
        else:
            hidden = att._narrow_unmixed(first.standard, self.ln1, state.time_shift, flags, paths)
        update, wkv, v_first = att._attend(mixes, hidden, state.wkv, flags, v_first)
        second = norm_and_mix(
            first.stream.plus(update), self.ln2, [self.ffn.x_k], state.channel_shift
        )
        x = second.stream.plus(self.ffn._feed_forward(*second.mixes))
        return x, BlockState(first.carried, wkv, second.carried), v_first
