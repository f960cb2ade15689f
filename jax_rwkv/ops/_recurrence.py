"""What the pure-JAX recurrences share: padding, resets and state pools."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax


def expand(flags: Array, like: Array) -> Array:
    """Adds trailing axes, so that `flags` broadcasts against `like`."""
    return lax.expand_dims(flags, range(flags.ndim, like.ndim))


def keep(flags: Array | None, x: Array) -> Array:
    """Zeroes `x` where `flags`, which covers its leading axes, is False. NaN goes too."""
    return x if flags is None else jnp.where(expand(flags, x), x, 0)


def step_in_pool(
    step: Callable[[Sequence[Array], Array], tuple[Array, Array]],
    inputs: Sequence[Array],
    pool: Array,
    slots: Array,
) -> tuple[Array, Array]:
    """Runs `step(inputs, state)` on the states that `slots` picks, and writes them back."""
    size = pool.shape[0]
    if size == 0:
        return jnp.zeros_like(inputs[0]), pool
    active = (slots >= 0) & (slots < size)
    rows = pool.at[jnp.where(active, slots, size)]  # Indexing would wrap a negative slot around.
    y, state = step([keep(active, x) for x in inputs], rows.get(mode="fill", fill_value=0))
    return y, rows.set(state, mode="drop")
