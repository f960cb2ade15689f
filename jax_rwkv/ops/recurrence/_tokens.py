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


def or_empty(state: Array | None, x: Array, axes: str) -> Array:
    """`state`, or the empty matrix state for activations `x` whose `axes` end in H and N."""
    if state is not None:
        return state
    heads, size = x.shape[-2:]
    return Placement(jax.typeof(x), axes).zeros("HNN", (heads, size, size), state_dtype(x.dtype))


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


def pooled(step: Step) -> Step:
    """`step` on the states that `slots` picks: (*inputs, pool, reset, slots) -> (y, pool)."""

    def step_in_pool(*operands: Any) -> tuple[Array, Array]:
        *inputs, pool, reset, slots = operands
        size = pool.shape[0]
        active = (slots >= 0) & (slots < size)
        # Indexing would wrap a negative slot. Unless indices are known to be unique, the gradient
        # looks for the last write to each, with arrays that explicit mode gathers.
        beyond = size + jnp.arange(slots.shape[0], dtype=slots.dtype)
        rows = pool.at[jnp.where(active, slots, beyond)]
        sharding = jax.typeof(pool).sharding
        sharding = sharding if sharding.mesh.explicit_axes else None
        state = rows.get(mode="fill", fill_value=0, unique_indices=True, out_sharding=sharding)
        y, state = step(*(keep(active, x) for x in inputs), state, reset)
        return y, rows.set(state, mode="drop", unique_indices=True, out_sharding=sharding)

    return step_in_pool
