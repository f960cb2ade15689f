"""The official optimiser recipe."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

FINAL_RATE_FRACTION = 0.1
DECAYED = ("embedding", "kernel", "time_state", "tuned_state")
RATE_MULTIPLIERS = {"w0": 2.0, "time_decay": 2.0, "time_first": 3.0}


def _name_among(names: Collection[str], path: tuple[Any, ...]) -> str | None:
    parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return next((part for part in parts if part in names), None)


def _parameters_named(names: Collection[str]) -> Callable[[Any], Any]:
    return lambda tree: jax.tree.map_with_path(lambda at, _: bool(_name_among(names, at)), tree)


def _multiply(updates: Any, _: Any) -> Any:
    return jax.tree.map_with_path(
        lambda at, update: update * RATE_MULTIPLIERS[str(_name_among(RATE_MULTIPLIERS, at))],
        updates,
    )


class Recipe(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `optimizer` gives. It goes by names and not by shapes, so it can work on `Stacks`."""


def optimizer(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.1
) -> optax.GradientTransformation:
    """AdamW as RWKV's authors use it, for the `nnx.Param` state of a model.

    Gradients are clipped to norm 1. Weight decay applies to the embedding, the linear layers and
    a tuned state, not to low-rank matrices or vectors. `w0` and `time_decay` learn at twice the
    rate, and `time_first` at three times. Parameters in 16 bits learn as float32 ones do.
    """
    # Stored checkpoints have the layout of this chain's state.
    recipe = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            learning_rate,
            b1=0.9,
            b2=0.99,
            eps=1e-18,  # Zero initial values make many early gradients far smaller than 1e-8.
            weight_decay=weight_decay,
            mask=_parameters_named(DECAYED),
        ),
        optax.masked(optax.stateless(_multiply), _parameters_named(RATE_MULTIPLIERS)),
    )
    return Recipe(*in_float32(recipe))


class WithRemainders(NamedTuple):
    inner: optax.OptState
    remainders: Any  # What rounding to its dtype took from each parameter.


def widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def _rounded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    limits = jnp.finfo(like.dtype)  # type: ignore[no-untyped-call]
    # XLA may drop a pair of casts, but never this.
    return jax.lax.reduce_precision(x, limits.nexp, limits.nmant)


def in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Lets updates that are too small for a 16-bit parameter add up, until they move it."""

    def init(parameters: Any) -> optax.OptState:
        if all(x.dtype.itemsize >= 4 for x in jax.tree.leaves(parameters)):
            return inner.init(parameters)
        wide = widened(parameters)
        return WithRemainders(inner.init(wide), jax.tree.map(jnp.zeros_like, wide))

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> Any:
        if not isinstance(state, WithRemainders):
            return inner.update(gradients, state, params, **extra)
        exact = jax.tree.map(jnp.add, widened(params), state.remainders)
        updates, inner_state = inner.update(widened(gradients), state.inner, exact, **extra)
        exact = optax.apply_updates(exact, updates)
        rounded = jax.tree.map(_rounded_like, exact, params)
        remainders = optax.tree.sub(exact, rounded)
        return optax.tree.sub(rounded, widened(params)), WithRemainders(inner_state, remainders)

    return optax.GradientTransformationExtraArgs(init, update)


def schedule(peak: float, steps: int, warmup_steps: int) -> optax.Schedule:
    """A linear warm-up, whose first step already learns, then a cosine down to a tenth."""
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup_steps + 1),
        peak_value=peak,
        warmup_steps=warmup_steps,
        decay_steps=max(steps - 1, warmup_steps + 1),
        end_value=FINAL_RATE_FRACTION * peak,
    )
