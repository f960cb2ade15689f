"""What the pure-JAX recurrences share: padding, resets and state pools."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops._shapes import state_dtype
from jax_rwkv.ops._sharding import Placement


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


def step_in_pool(
    step: Callable[[Sequence[Array], Array], tuple[Array, Array]],
    inputs: Sequence[Array],
    pool: Array,
    slots: Array,
) -> tuple[Array, Array]:
    """Runs `step(inputs, state)` on the states that `slots` picks, and writes them back."""
    size = pool.shape[0]
    active = (slots >= 0) & (slots < size)
    rows = pool.at[jnp.where(active, slots, size)]  # Indexing would wrap a negative slot around.
    sharding = jax.typeof(pool).sharding
    sharding = sharding if sharding.mesh.explicit_axes else None
    state = rows.get(mode="fill", fill_value=0, out_sharding=sharding)
    y, state = step([keep(active, x) for x in inputs], state)
    return y, rows.set(state, mode="drop", out_sharding=sharding)
