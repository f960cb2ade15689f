"""Choosing the next token from logits."""

import dataclasses
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_rwkv.nn import checked_size
from jax_rwkv.tokenizer import END_OF_TEXT


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn. Bans and penalties apply first, then temperature, top-k and top-p.

    Attributes:
      temperature: divides the logits. 0 takes the likeliest token.
      top_k: keeps this many of the likeliest tokens; None keeps all.
      top_p: keeps the fewest likeliest tokens whose probabilities sum to at least this.
      presence_penalty: subtracted from the logit of each token that this call has generated.
      frequency_penalty: likewise, once for each time that it was generated.
      stop_tokens: a row ends with the first of these that it generates.
      banned_tokens: never generated.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_tokens: Collection[int] = (END_OF_TEXT,)
    banned_tokens: Collection[int] = ()

    def __post_init__(self) -> None:
        for name, holds, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
        ):
            if not holds:
                raise ValueError(f"Sampling: {name} must be {wanted}; got {getattr(self, name)}.")
        if self.top_k is not None:
            checked_size("Sampling", "top_k", self.top_k)
        for name in ("stop_tokens", "banned_tokens"):
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, tuple(map(operator.index, given)))
            except TypeError:
                raise TypeError(f"Sampling: {name} must be token ids; got {given!r}.") from None


class Method(NamedTuple):
    """The stages that are compiled in. Sorting a vocabulary is too slow to do for nothing."""

    random: bool
    truncated: bool


class Rules(NamedTuple):
    """A `Sampling` as arrays, so that other values need no compilation."""

    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike
    presence_penalty: ArrayLike
    frequency_penalty: ArrayLike
    stops: jax.Array  # bool [V]
    banned: jax.Array  # bool [V]


def prepare(sampling: Sampling, vocab_size: int) -> tuple[Method, Rules]:
    def members(name: str) -> np.ndarray:
        tokens = getattr(sampling, name)
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            raise ValueError(f"Sampling: {name} must be in 0..{vocab_size - 1}; got {outside[0]}.")
        return np.isin(np.arange(vocab_size), tokens)

    banned = members("banned_tokens")
    if banned.all():
        raise ValueError("Sampling: banned_tokens leaves no token to generate.")
    top_k = min(sampling.top_k or vocab_size, vocab_size)
    # Anything colder is 0 in float32.
    random = bool(sampling.temperature >= np.finfo(np.float32).tiny)
    rules = (
        np.float32(sampling.temperature),
        np.int32(top_k),
        np.float32(sampling.top_p),
        np.float32(sampling.presence_penalty),
        np.float32(sampling.frequency_penalty),
        members("stop_tokens"),
        banned,
    )
    method = Method(random, random and bool(top_k < vocab_size or sampling.top_p < 1))
    return method, Rules(*jax.device_put(rules))


def _truncate(scores: jax.Array, rules: Rules) -> jax.Array:
    """Applies top-k and top-p to one row. Tokens that tie with the last one kept stay too."""
    ranked = jnp.sort(scores, stable=False)[::-1]
    in_top_k = jnp.arange(len(scores)) < rules.top_k
    probabilities = jax.nn.softmax(ranked, where=in_top_k)
    mass_before = jnp.cumsum(probabilities) - probabilities
    kept = (in_top_k & ((mass_before < rules.top_p) | (rules.top_p == 1))).at[0].set(True)
    return jnp.where(scores >= ranked.min(where=kept, initial=jnp.inf), scores, -jnp.inf)


def _categorical(key: jax.Array, scores: jax.Array) -> jax.Array:
    """Draws a group, then a token in it: random numbers for a whole vocabulary are slow.

    The largest score must be 0.
    """
    size = math.isqrt(len(scores))
    groups = jnp.pad(scores, (0, -len(scores) % size), constant_values=-jnp.inf).reshape(-1, size)
    group_key, token_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jnp.log(jnp.exp(groups).sum(-1)))
    return group * size + jax.random.categorical(token_key, groups[group])


def draw(
    logits: jax.Array, counts: jax.Array, key: jax.Array, method: Method, rules: Rules
) -> jax.Array:
    """One row's next token, from its `logits` [V] and how often it has generated each token."""
    penalties = jnp.where(counts > 0, rules.presence_penalty + counts * rules.frequency_penalty, 0)
    scores = jnp.where(rules.banned, -jnp.inf, logits - penalties)
    if not method.random:
        return scores.argmax().astype(jnp.int32)
    scores = (scores - scores.max()) / rules.temperature
    if method.truncated:
        scores = _truncate(scores, rules)
    return _categorical(key, scores).astype(jnp.int32)
