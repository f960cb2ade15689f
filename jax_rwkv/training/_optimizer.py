"""The official optimiser recipe."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_rwkv import Implementation
from jax_rwkv.ops import adamw

FINAL_RATE_FRACTION = 0.1
LARGEST_NORM, FIRST_DECAY, SECOND_DECAY = 1.0, 0.9, 0.99
EPSILON = 1e-18  # Zero initial values make many early gradients far smaller than 1e-8.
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
    """What `optimizer` gives. On one device, `Trainer` runs it as `in_one_pass`."""

    learning_rate: optax.ScalarOrSchedule
    weight_decay: float

    def fits(self, parameters: Any) -> bool:
        """Whether `in_one_pass` takes them. It takes no schedule of weight decay."""
        dtypes = {x.dtype.name for x in jax.tree.leaves(parameters)}
        return dtypes <= {"bfloat16", "float16", "float32"} and not callable(self.weight_decay)


def optimizer(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.1
) -> optax.GradientTransformation:
    """AdamW as RWKV's authors use it, for the `nnx.Param` state of a model.

    Gradients are clipped to norm 1. Weight decay applies to the embedding, the linear layers and
    a tuned state, not to low-rank matrices or vectors. `w0` and `time_decay` learn at twice the
    rate, and `time_first` at three times. Parameters in 16 bits learn as float32 ones do.
    """
    # Stored checkpoints have the layout of this chain's state.
    chain = optax.chain(
        optax.clip_by_global_norm(LARGEST_NORM),
        optax.adamw(
            learning_rate,
            b1=FIRST_DECAY,
            b2=SECOND_DECAY,
            eps=EPSILON,
            weight_decay=weight_decay,
            mask=_parameters_named(DECAYED),
        ),
        optax.masked(optax.stateless(_multiply), _parameters_named(RATE_MULTIPLIERS)),
    )
    recipe = Recipe(*in_float32(chain))
    recipe.learning_rate, recipe.weight_decay = learning_rate, weight_decay
    return recipe


class WithRemainders(NamedTuple):
    inner: optax.OptState
    remainders: Any  # What rounding to its dtype took from each parameter.


def widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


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
        rounded = jax.tree.map(adamw.rounded_like, exact, params)
        remainders = optax.tree.sub(exact, rounded)
        return optax.tree.sub(rounded, widened(params)), WithRemainders(inner_state, remainders)

    return optax.GradientTransformationExtraArgs(init, update)


def in_one_pass(
    recipe: Recipe,
    implementation: Implementation | None,
    gradients: Any,
    state: Any,
    parameters: Any,
    low_bits: dict[str, jax.Array],
    may_change: jax.Array,
) -> tuple[Any, Any, dict[str, jax.Array], jax.Array]:
    """The state, parameters and `low_bits` after the recipe's step, and the gradients' norm.

    `low_bits` has those of the parameters that are split, by `keystr`. Nothing changes unless
    `may_change` holds and the norm is finite.
    """
    norm = adamw.norm(jax.tree.leaves(gradients), implementation=implementation)
    is_taken, has_remainders = may_change & jnp.isfinite(norm), isinstance(state, WithRemainders)
    clipping, (adam, decaying, scheduling), multiplying = state.inner if has_remainders else state

    def counted(part: Any) -> Any:
        count = jnp.where(is_taken, optax.safe_increment(part.count), part.count)
        return part._replace(count=count)

    rate: Any = recipe.learning_rate
    if callable(rate):
        rate, scheduling = rate(scheduling.count), counted(scheduling)
    adam = counted(adam)
    step = adamw.Step(
        is_taken,
        gradient_scale=jnp.minimum(1, LARGEST_NORM / norm),
        first_correction=1 / (1 - FIRST_DECAY**adam.count),
        second_correction=1 / (1 - SECOND_DECAY**adam.count),
        rate=rate,
    )

    tree: Any
    named, tree = jax.tree.flatten_with_path(parameters)
    paths, values = zip(*named, strict=True)
    names = list(map(jax.tree_util.keystr, paths))
    remainders: Any = jax.tree.leaves(state.remainders) if has_remainders else [None] * len(values)
    rests = [
        low_bits.get(name, remainder if value.dtype.itemsize < 4 else None)
        for name, value, remainder in zip(names, values, remainders, strict=True)
    ]
    before = map(adamw.Parameter, *map(jax.tree.leaves, (adam.mu, adam.nu)), values, rests)
    settings = [_settings_of(path, recipe.weight_decay) for path in paths]
    after = adamw.update(
        step, jax.tree.leaves(gradients), list(before), settings, implementation=implementation
    )
    first, second, values, rests = map(list, zip(*after, strict=True))

    adam = adam._replace(mu=tree.unflatten(first), nu=tree.unflatten(second))
    state = clipping, (adam, decaying, scheduling), multiplying
    if has_remainders:
        pairs = zip(rests, remainders, strict=True)
        kept = (old if new is None or new.dtype != old.dtype else new for new, old in pairs)
        state = WithRemainders(state, tree.unflatten(kept))
    low_bits = {name: rest for name, rest in zip(names, rests, strict=True) if name in low_bits}
    return state, tree.unflatten(values), low_bits, norm


def _settings_of(path: tuple[Any, ...], weight_decay: float) -> adamw.Settings:
    multiplier = RATE_MULTIPLIERS.get(_name_among(RATE_MULTIPLIERS, path) or "", 1.0)
    weight_decay = float(weight_decay) if _name_among(DECAYED, path) else 0.0
    return adamw.Settings(FIRST_DECAY, SECOND_DECAY, EPSILON, weight_decay, multiplier)


def schedule(peak: float, steps: int, warmup_steps: int) -> optax.Schedule:
    """A linear warm-up, whose first step already learns, then a cosine down to a tenth."""
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup_steps + 1),
        peak_value=peak,
        warmup_steps=warmup_steps,
        decay_steps=max(steps - 1, warmup_steps + 1),
        end_value=FINAL_RATE_FRACTION * peak,
    )
