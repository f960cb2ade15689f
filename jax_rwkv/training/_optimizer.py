"""The official optimiser recipe."""

from collections.abc import Callable
from typing import Any

import jax
import optax

FINAL_RATE_FRACTION = 0.1


def _parameters_named(*names: str) -> Callable[[Any], Any]:
    def is_named(path: tuple[Any, ...], _: Any) -> bool:
        parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        return any(name in parts for name in names)

    return lambda parameters: jax.tree.map_with_path(is_named, parameters)


def optimizer(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.1
) -> optax.GradientTransformation:
    """AdamW as RWKV's authors use it, for the `nnx.Param` state of a model.

    Gradients are clipped to norm 1. Weight decay applies to the embedding and the linear layers,
    not to low-rank matrices or vectors. `w0` learns at twice the rate.
    """
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            learning_rate,
            b1=0.9,
            b2=0.99,
            eps=1e-18,  # Zero initial values make many early gradients far smaller than 1e-8.
            weight_decay=weight_decay,
            mask=_parameters_named("embedding", "kernel"),
        ),
        optax.masked(optax.scale(2.0), _parameters_named("w0")),
    )


def schedule(peak: float, steps: int, warmup_steps: int) -> optax.Schedule:
    """A linear warm-up, whose first step already learns, then a cosine down to a tenth."""
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup_steps + 1),
        peak_value=peak,
        warmup_steps=warmup_steps,
        decay_steps=max(steps - 1, warmup_steps + 1),
        end_value=FINAL_RATE_FRACTION * peak,
    )
