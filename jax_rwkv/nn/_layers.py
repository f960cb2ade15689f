"""What the time mixes, channel mixes and blocks of all versions have in common."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv import Implementation
from jax_rwkv.nn import _sizes, arguments
from jax_rwkv.nn._numerics import LayerNorm, Numerics, float_dtype
from jax_rwkv.nn._sequence import BlockState, Flags, TimeMixState, zero_padding
from jax_rwkv.ops.recurrence import PoolRows
from jax_rwkv.ops.rwkv7_block import token_shift

StateT = TypeVar("StateT")
LogicalAxes = Mapping[str, tuple[str | None, ...]]


class TunedState(nnx.Param[jax.Array]):
    """A learned WKV state to start from. It is float32, as every state is."""


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What a layer's parameters are made from. Their initial values depend on its depth."""

    width: int
    sizes: Mapping[str, int]
    layer: int
    num_layers: int
    rngs: nnx.Rngs

    @property
    def falling(self) -> float:
        return 1 - self.layer / self.num_layers

    @property
    def rising(self) -> float:
        return self.layer / max(self.num_layers - 1, 1)

    @property
    def head_norm_scale(self) -> float:
        return float(((self.layer + 1) / self.num_layers) ** 0.7)

    @property
    def ramp(self) -> np.ndarray:
        return np.linspace(0, 1, self.width)

    def current_share(self, exponent: float) -> np.ndarray:
        """How much of each channel a token shift takes from the current token."""
        share: np.ndarray = (np.arange(self.width) / self.width) ** exponent
        return share


class Layer(nnx.Module, Generic[StateT]):
    """A map from [B, T, width] to [B, T, width] that carries a state along T.

    Args:
      width: the number of channels.
      layer, num_layers: its place in the network, which the initial values depend on.
      dtype: of matrix products and of the WKV op's inputs.
      param_dtype: of the stored parameters.
      implementation: passed to the ops.
      rngs: its `params` stream draws the initial values.
      **sizes: those of `models.Config` that this layer has, such as `head_size` or `ffn_width`.
    """

    # A version's module states these traits, so that no other code asks for its number.
    version: ClassVar[int]
    hands_on_values: ClassVar[bool] = False  # Whether the first layer makes the others' `v_first`.
    # By attribute, the axes of its [in, out] matrices. `sharding` lays them over a mesh.
    logical_axes: ClassVar[LogicalAxes] = {}

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        """The optional sizes that it has, and their defaults."""
        raise NotImplementedError

    def __init__(
        self,
        width: int,
        *,
        layer: int = 0,
        num_layers: int = 1,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        **sizes: int | None,
    ) -> None:
        name = self._name
        self.width = _sizes.checked_size(name, "width", width)
        if layer not in range(_sizes.checked_size(name, "num_layers", num_layers)):
            raise ValueError(f"{name}: layer must be in 0..{num_layers - 1}; got {layer!r}.")
        self.numerics = Numerics(
            float_dtype(dtype, f"{name}: dtype"), float_dtype(param_dtype, f"{name}: param_dtype")
        )
        self.implementation = implementation
        chosen = _sizes.choose_sizes(name, self.width, self.official_sizes(self.width), sizes)
        self._create(Blueprint(self.width, chosen, layer, num_layers, rngs))

    def __call__(
        self,
        x: ArrayLike,
        state: StateT | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[jax.Array, StateT]:
        """Returns the output, 0 on padding, and the state after the last token.

        Args:
          x: floating-point [B, T, width].
          state: from an earlier call, to continue it. A batch of 1 is broadcast.
          mask: bool [B, T], False on padding, which may hold anything and leaves the state as is.
          reset: bool [B, T], True to empty the state before that token. Ignored on padding.
        """
        y, after, _ = self._advance(*self._checked(x, state, mask, reset), None)
        # Only a block takes in a mix's result while that is wider than `dtype`.
        return y if isinstance(self, Block) else y.astype(self.numerics.dtype), after

    def empty_state(self, batch_size: int) -> StateT:
        """The state before any token, as arrays."""
        raise NotImplementedError

    def initial_state(self, batch_size: int) -> StateT:
        """What `state=None` stands for: the empty state, unless the layer has a tuned one."""
        rows: StateT = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (batch_size, *x.shape[1:])), self._initial_state()
        )
        return rows

    def _initial_state(self) -> StateT:
        """With batch 1."""
        return self.empty_state(1)

    @property
    def _name(self) -> str:
        return f"rwkv{self.version}.{type(self).__name__}"

    def _create(self, plan: Blueprint) -> None:
        raise NotImplementedError

    def _advance(
        self, x: jax.Array, state: StateT, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, StateT, jax.Array | None]:
        """A call on checked inputs. RWKV-7's blocks hand `v_first` on; elsewhere it stays None."""
        raise NotImplementedError

    def _checked(
        self, x: Any, state: Any, mask: Any, reset: Any
    ) -> tuple[jax.Array, StateT, Flags]:
        name = self._name
        x = arguments.as_array(name, "x", x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name}: x must be floating-point; got {x.dtype}.")
        if x.ndim != 3 or x.shape[2] != self.width:
            raise ValueError(f"{name}: x must be [B, T, {self.width}]; got {x.shape}.")
        x, start = jnp.asarray(x), self._initial_state()
        flags = Flags.for_rows(
            arguments.check_flags(name, "mask", mask, x.shape[:2]),
            arguments.check_flags(name, "reset", reset, x.shape[:2]),
            x,
        )
        state = arguments.check_state(name, "state", start if state is None else state, start, x)
        return zero_padding(x, flags.mask), state, flags

    def _shift(
        self, x: jax.Array, carried: jax.Array, flags: Flags
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`x` and the tokens before it, in the compute dtype and 0 on pads, and the new carry."""
        x = zero_padding(x.astype(self.numerics.dtype), flags.mask)
        return x, *token_shift(x, carried, flags.mask, flags.reset)

    def _empty_shift(self, batch_size: int) -> jax.Array:
        return jnp.zeros((batch_size, self.width), jnp.float32)


class TimeMix(Layer[TimeMixState]):
    logical_axes: ClassVar[LogicalAxes] = {
        **dict.fromkeys(("receptance", "key", "value", "gate"), ("embed", "heads")),
        "output": ("heads", "embed"),
    }
    _tuned_state_name: ClassVar[str] = "tuned_state"
    head_size: int

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return {"head_size": 64}

    def empty_state(self, batch_size: int) -> TimeMixState:
        return TimeMixState(self._empty_shift(batch_size), self._empty_wkv(batch_size))

    def _empty_wkv(self, batch_size: int) -> jax.Array:
        size = self.head_size
        return jnp.zeros((batch_size, self.width // size, size, size), jnp.float32)

    @property
    def _tuned_state(self) -> TunedState | None:
        return getattr(self, self._tuned_state_name, None)

    def _add_tuned_state(self) -> None:
        if self._tuned_state is None:
            setattr(self, self._tuned_state_name, TunedState(self._untuned()))

    def _untuned(self) -> jax.Array:
        """The value that a tuned state starts from."""
        return self._empty_wkv(1)[0]

    def _wkv_from(self, tuned: jax.Array) -> jax.Array:
        return tuned

    def _initial_state(self) -> TimeMixState:
        if (tuned := self._tuned_state) is None:
            return self.empty_state(1)
        return TimeMixState(self._empty_shift(1), self._wkv_from(tuned[...])[None])

    def _advance(
        self, x: jax.Array, state: TimeMixState, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, TimeMixState, jax.Array | None]:
        x, previous, shift = self._shift(x, state.time_shift, flags)
        y, wkv, v_first = self._mix(x, previous, state.wkv, flags, v_first)
        return zero_padding(y, flags.mask), TimeMixState(shift, wkv), v_first

    def _mix(
        self,
        x: jax.Array,
        previous: jax.Array,
        state: jax.Array,
        flags: Flags,
        v_first: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        raise NotImplementedError

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.width // self.head_size, self.head_size)

    def _recur(
        self,
        op: Callable[..., tuple[jax.Array, jax.Array]],
        step: Callable[..., tuple[jax.Array, jax.Array]],
        inputs: tuple[jax.Array, ...],
        state: jax.Array,
        flags: Flags,
    ) -> tuple[jax.Array, jax.Array]:
        """Runs `op`, or for one token `step`, on per-token `inputs`.

        A step has no mask. A pad's keys are 0, so with a log decay of 0 it changes no matrix state.
        """
        mask, reset, slots = flags
        if inputs[0].shape[1] != 1:
            return op(
                *inputs, state=state, mask=mask, reset=reset, implementation=self.implementation
            )
        y, state = step(
            *(x[:, 0] for x in inputs),
            state=state,
            slots=slots,
            reset=None if reset is None else reset[:, 0],
            implementation=self.implementation,
        )
        return y[:, None], state


class ChannelMix(Layer[jax.Array]):
    logical_axes: ClassVar[LogicalAxes] = {
        "key": ("embed", "hidden"),
        "value": ("hidden", "embed"),
        "receptance": ("embed", "hidden"),
    }

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        return {"ffn_width": 4 * width}

    def empty_state(self, batch_size: int) -> jax.Array:
        return self._empty_shift(batch_size)

    def _advance(
        self, x: jax.Array, state: jax.Array, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        x, previous, state = self._shift(x, state, flags)
        return self._mix(x, previous), state, v_first

    def _mix(self, x: jax.Array, previous: jax.Array) -> jax.Array:
        raise NotImplementedError


class Block(Layer[BlockState]):
    takes_stream: ClassVar[bool] = False  # Whether `_advance` also maps a `Stream` to a `Stream`.
    _parts: ClassVar[tuple[type[TimeMix], type[ChannelMix]]]

    @classmethod
    def official_sizes(cls, width: int) -> dict[str, int]:
        time_mix, channel_mix = cls._parts
        return time_mix.official_sizes(width) | channel_mix.official_sizes(width)

    def _create(self, plan: Blueprint) -> None:
        options: dict[str, Any] = {
            "layer": plan.layer,
            "num_layers": plan.num_layers,
            "dtype": self.numerics.dtype,
            "param_dtype": self.numerics.param_dtype,
            "implementation": self.implementation,
            "rngs": plan.rngs,
        }
        sizes: dict[str, Any] = dict(plan.sizes)
        ffn_width = sizes.pop("ffn_width")
        time_mix, channel_mix = self._parts
        self.ln1 = LayerNorm(self.width, self.numerics)
        self.att = time_mix(self.width, **options, **sizes)
        self.ln2 = LayerNorm(self.width, self.numerics)
        self.ffn = channel_mix(self.width, **options, ffn_width=ffn_width)

    def empty_state(self, batch_size: int) -> BlockState:
        return BlockState(*self.att.empty_state(batch_size), self.ffn.empty_state(batch_size))

    def _initial_state(self) -> BlockState:
        return BlockState(*self.att._initial_state(), self.ffn._initial_state())

    def _advance(
        self, x: jax.Array, state: BlockState, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, BlockState, jax.Array | None]:
        before = TimeMixState(state.time_shift, state.wkv)
        update, after, v_first = self.att._advance(self.ln1(x), before, flags, v_first)
        x += update.astype(x.dtype)
        update, shift, _ = self.ffn._advance(self.ln2(x), state.channel_shift, flags, None)
        return x + update.astype(x.dtype), BlockState(*after, shift), v_first

    @staticmethod
    def _decode(
        blocks: Sequence[Any], x: jax.Array, states: Sequence[BlockState], flags: Flags
    ) -> tuple[jax.Array, tuple[BlockState, ...]] | None:
        """One token through all of a model's blocks at once, if the version has a way to."""
        return None

    def _advance_in_pool(
        self, x: jax.Array, pool: BlockState, flags: Flags, v_first: jax.Array | None
    ) -> tuple[jax.Array, BlockState, jax.Array | None]:
        """`_advance` on the states at `flags.slots`. A step's WKV op finds its own in the pool."""
        assert flags.slots is not None
        rows, is_step = PoolRows(flags.slots), x.shape[1] == 1
        wkv = pool.wkv if is_step else rows.read(pool.wkv)
        state = BlockState(rows.read(pool.time_shift), wkv, rows.read(pool.channel_shift))
        x, state, v_first = self._advance(x, state, flags, v_first)
        pool = BlockState(
            rows.write(pool.time_shift, state.time_shift),
            state.wkv if is_step else rows.write(pool.wkv, state.wkv),
            rows.write(pool.channel_shift, state.channel_shift),
        )
        return x, pool, v_first
