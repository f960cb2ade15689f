"""The definition."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Step(NamedTuple):
    """Scalars that change from step to step."""

    is_taken: Any  # If 0, nothing changes.
    gradient_scale: Any
    first_correction: Any  # Multiplies the first moment, which starts from 0.
    second_correction: Any
    rate: Any


class Settings(NamedTuple):
    first_decay: float
    second_decay: float
    epsilon: float
    weight_decay: float
    rate_multiplier: float


class Parameter(NamedTuple):
    """A 16-bit `value` comes with its `rest`: a float32 remainder, or the int16 of `split`."""

    first: Array  # The moments.
    second: Array
    value: Array
    rest: Array | None


@jax.jit
def split(x: Array) -> tuple[Array, Array]:
    """A float32 as the nearest bfloat16, with ties away from 0, and the 16 bits that this lacks."""
    bits = jnp.where(jnp.isnan(x), jnp.nan, x).view(jnp.int32)  # Another NaN might round to 0.
    return ((bits + 0x8000) >> 16).astype(jnp.int16).view(jnp.bfloat16), bits.astype(jnp.int16)


@jax.jit
def join(value: Array, rest: Array) -> Array:
    bits = (value.view(jnp.int16).astype(jnp.int32) << 16) + rest.astype(jnp.int32)
    return bits.view(jnp.float32)


def rounded_like(x: Array, like: Array) -> Array:
    limits = jnp.finfo(like.dtype)  # type: ignore[no-untyped-call]
    # XLA may drop a pair of casts, but never this.
    rounded = lax.reduce_precision(x, limits.nexp, limits.nmant)
    if like.dtype != jnp.float16:
        return rounded
    unit = float(limits.smallest_subnormal)  # Many weights are subnormal, which that makes 0.
    return jnp.where(jnp.abs(x) < float(limits.tiny), jnp.round(x / unit) * unit, rounded)


def update(step: Step, gradient: Array, before: Parameter, settings: Settings) -> Parameter:
    first, second, value, rest = before
    if rest is not None:
        value = join(value, rest) if rest.dtype == jnp.int16 else value.astype(rest.dtype) + rest
    clipped = gradient.astype(value.dtype) * step.gradient_scale
    first = settings.first_decay * first + (1 - settings.first_decay) * clipped
    second = settings.second_decay * second + (1 - settings.second_decay) * clipped**2
    size = jnp.sqrt(second * step.second_correction) + settings.epsilon
    direction = first * step.first_correction / size + settings.weight_decay * value
    value -= step.rate * settings.rate_multiplier * direction
    if rest is not None and rest.dtype == jnp.int16:
        value, rest = split(value)
    elif rest is not None:
        rounded = rounded_like(value, before.value)
        value, rest = rounded.astype(before.value.dtype), value - rounded
    pairs: Any = zip((first, second, value, rest), before, strict=True)
    return Parameter._make(
        None if old is None else jnp.where(step.is_taken != 0, new, old) for new, old in pairs
    )
