"""What the pure-JAX recurrences share: padding, resets, the scan over tokens and state pools."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv._binding import Placement
from jax_rwkv.ops.checks import state_dtype

Step = Callable[..., tuple[Array, Array]]  # (*inputs, state, reset) -> (y, state)


def expand(flags: Array, like: Array) -> Array:
    """Adds trailing axes, so that `flags` broadcasts against `like`."""
    return lax.expand_dims(flags, range(flags.ndim, like.ndim))


def keep(flags: Array | None, x: Array) -> Array:
    """Zeroes `x` where `flags`, which covers its leading axes, is False. NaN goes too."""
    return x if flags is None else jnp.where(expand(flags, x), x, 0)


def or_empty(state: Array | None, x: Array, axes: str, keys: int | None = None) -> Array:
    """`state`, or the empty [H, K, V] one for values `x` whose `axes` end in H and V.

    K is `keys`, by default V.
    """
    if state is not None:
        return state
    heads, size = x.shape[-2:]
    shape = heads, size if keys is None else keys, size
    return Placement(jax.typeof(x), axes).zeros("HKV", shape, state_dtype(x.dtype))


def read(state: Array, query: Array) -> Array:
    """S^T query, for a matrix state."""
    # Not a multiply and a sum: on a CPU, XLA miscompiles that when the state is a broadcast.
    return jnp.einsum("...kv,...k->...v", state, query, precision=lax.Precision.HIGHEST)


def outer(key: Array, value: Array) -> Array:
    return key[..., :, None] * value[..., None, :]


def scan_tokens(
    step: Step,
    inputs: Sequence[Array],
    state: Array,
    mask: Array | None,
    reset: Array | None,
    time: int,
) -> tuple[Array, Array]:
    """Runs `step` along the axis `time` of the inputs and flags. `y` is of the first's dtype."""

    @partial(jax.checkpoint, prevent_cse=False)
    def advance(
        state: Array, token: tuple[list[Array], Array | None, Array | None]
    ) -> tuple[Array, Array]:
        inputs, real, reset = token
        if real is not None:  # Padding starts from nothing, or a NaN state would reach gradients.
            reset = ~real if reset is None else reset | ~real
        y, after = step(*inputs, state, reset)
        return after if real is None else jnp.where(expand(real, state), after, state), y

    tokens = ([keep(mask, x).astype(state.dtype) for x in inputs], mask, reset)
    state, y = lax.scan(advance, state, jax.tree.map(lambda x: jnp.moveaxis(x, time, 0), tokens))
    return keep(mask, jnp.moveaxis(y, 0, time).astype(inputs[0].dtype)), state


class PoolRows:
    """The rows of a pool that `slots` picks. One outside it reads as 0, and is not written."""

    def __init__(self, slots: Array) -> None:
        self._slots = slots

    def active(self, pool: Array) -> Array:
        return (self._slots >= 0) & (self._slots < pool.shape[0])

    def read(self, pool: Array) -> Array:
        rows: Array = self._at(pool).get(mode="fill", fill_value=0, **self._options(pool))
        return rows

    def write(self, pool: Array, rows: Array) -> Array:
        written: Array = self._at(pool).set(rows, mode="drop", **self._options(pool))
        return written

    def _at(self, pool: Array) -> Any:
        # Indexing would wrap a negative slot. Unless indices are known to be unique, the gradient
        # looks for the last write to each, with arrays that explicit mode gathers.
        beyond = pool.shape[0] + jnp.arange(self._slots.shape[0], dtype=self._slots.dtype)
        return pool.at[jnp.where(self.active(pool), self._slots, beyond)]

    def _options(self, pool: Array) -> dict[str, Any]:
        sharding = jax.typeof(pool).sharding
        explicit = sharding if sharding.mesh.explicit_axes else None
        return {"unique_indices": True, "out_sharding": explicit}


def pooled(step: Step) -> Step:
    """`step` on the states that `slots` picks: (*inputs, pool, reset, slots) -> (y, pool)."""

    def step_in_pool(*operands: Any, **static: Any) -> tuple[Array, Array]:
        *inputs, pool, reset, slots = operands
        rows = PoolRows(slots)
        inputs = [keep(rows.active(pool), x) for x in inputs]
        y, state = step(*inputs, rows.read(pool), reset, **static)
        return y, rows.write(pool, state)

    return step_in_pool
