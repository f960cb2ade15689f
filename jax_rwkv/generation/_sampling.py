"""Sampling the continuation of one prompt."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rwkv.models import RWKV


@functools.partial(jax.jit, static_argnames="count")
def _sample(
    model: RWKV, prompt: jax.Array, count: int, temperature: float, key: jax.Array
) -> jax.Array:
    # The prompt goes through the same one-token loop, which saves compiling the model twice.
    def advance(carry: tuple[jax.Array, Any], position: jax.Array) -> tuple[Any, jax.Array]:
        drawn, state = carry
        token = jnp.where(position < len(prompt), prompt.at[position].get(mode="clip"), drawn)
        logits, state = model(token[None, None], state)
        drawn = jax.random.categorical(
            jax.random.fold_in(key, position), logits[0, 0] / temperature
        )
        return (drawn.astype(prompt.dtype), state), drawn

    positions = jnp.arange(len(prompt) - 1 + count)
    _, tokens = jax.lax.scan(advance, (prompt[0], model.empty_state(1)), positions)
    return tokens[len(prompt) - 1 :]


def sample(
    model: RWKV, prompt: Sequence[int], count: int, *, temperature: float, seed: int
) -> list[int]:
    """Draws the `count` tokens that follow a prompt of at least one."""
    tokens = _sample(model, jnp.asarray(list(prompt)), count, temperature, jax.random.key(seed))
    return list(tokens.tolist())
