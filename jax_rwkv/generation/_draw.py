"""Choosing one row's next token from its logits, without sorting them.

A token's *gap* is how far its score lies below the best. Top-k and top-p each keep the tokens up
to some gap, and that gap is found by searching over its bits.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv.generation._sampling import Method, Rules

BITS_PER_PASS = 3  # With more, a pass on a GPU is no longer bound by memory.
SHIFTS = (*range(31 - BITS_PER_PASS, 0, -BITS_PER_PASS), 0)
FEW_ROWS = 64
LARGEST_SCORE = 1e38  # The difference of two is still a float32.


# Has an array written out by a kernel of its own. XLA would do it inside a reduction, slowly.
stored: Callable[[Any], Any] = jax.lax.optimization_barrier


def _groups(row: jax.Array, padding: float, size: int | None = None) -> jax.Array:
    size = min(size or math.isqrt(len(row)), len(row))
    return jnp.pad(row, (0, -len(row) % size), constant_values=padding).reshape(-1, size)


def _widest_gap(
    gaps: jax.Array, weigh: Callable[[jax.Array], jax.Array], limit: jax.Array, batch: int
) -> jax.Array:
    """The bits of the widest gap such that all narrower ones together weigh less than `limit`.

    Floats that are not negative have the order of their bits. A pass weighs what lies below each
    value of the next digit. Sums are in a fixed order, so the result is repeatable.
    """
    digits = jnp.arange(1, 2**BITS_PER_PASS, dtype=jnp.uint32)

    def search(group_size: int, unroll: bool) -> Any:
        groups = _groups(gaps, jnp.inf, group_size)
        bits = groups.view(jnp.uint32)

        def refine(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
            bounds = found + (digits << shift)
            # Weights that depend on the pass are computed in it, which beats reading them.
            weights = weigh(jnp.where(bits < bounds[-1], groups, jnp.inf))
            below = [jnp.where(bits < bound, weights, 0) for bound in jnp.unstack(bounds)]
            zeros = [np.float32(0)] * len(below)
            sums = jax.lax.reduce(below, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))
            digit = (jnp.stack(sums).sum(-1) < limit).sum(dtype=jnp.uint32)
            return found + (digit << shift), None

        return jax.lax.scan(refine, jnp.uint32(0), jnp.array(SHIFTS, jnp.uint32), unroll=unroll)[0]

    # On a GPU a loop costs launches, but XLA fuses its body better. A CPU adds in sequence, and
    # would lose digits in large groups.
    widest: jax.Array = jax.lax.platform_dependent(
        cuda=lambda: search(2048, unroll=batch <= FEW_ROWS),
        default=lambda: search(128, unroll=False),
    )
    return widest


def _truncate(
    gaps: jax.Array, temperature: jax.Array, method: Method, rules: Rules, batch: int = 1
) -> jax.Array:
    """Makes the gaps outside top-k and top-p infinite. Ties with the last token kept stay too."""
    kept = candidates = gaps = stored(gaps)
    bits = gaps.view(jnp.uint32)
    if method >= Method.TOP_K:
        widest = _widest_gap(gaps, jnp.ones_like, rules.top_k, batch)
        kept = jnp.where(bits <= widest, gaps, jnp.inf)
        candidates = stored(jnp.where(rules.official_order, gaps, kept))
    scale = -1 / jnp.where(rules.official_order, 1, temperature)

    def weigh(some: jax.Array) -> jax.Array:
        return jnp.exp(some * scale)

    limit = jnp.where(rules.top_p < 1, rules.top_p * weigh(candidates).sum(), jnp.inf)
    return jnp.where(bits <= _widest_gap(candidates, weigh, limit, batch), kept, jnp.inf)


def _categorical(key: jax.Array, scores: jax.Array) -> jax.Array:
    """Draws a group, then a token in it: random numbers for a whole vocabulary are slow.

    The largest score must be 0.
    """
    groups = _groups(scores, -jnp.inf)
    group_key, token_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jnp.log(jnp.exp(groups).sum(-1)))
    return group * groups.shape[1] + jax.random.categorical(token_key, groups[group])


def draw(
    logits: jax.Array,
    counts: jax.Array,
    key: jax.Array,
    method: Method,
    rules: Rules,
    batch: int = 1,
) -> jax.Array:
    """The next token, from float32 `logits` [V] and how often each token was generated.

    `batch` is the number of rows that this is mapped over. It does not change the result.
    """
    penalties = jnp.where(counts > 0, rules.presence_penalty + counts * rules.frequency_penalty, 0)
    scores = jnp.clip(logits - penalties, -LARGEST_SCORE, LARGEST_SCORE)
    scores = jnp.where(rules.banned | (logits == -jnp.inf), -jnp.inf, scores)
    best = scores.argmax().astype(jnp.int32)
    if method == Method.GREEDY:
        return best
    is_random = rules.temperature > 0
    temperature = jnp.where(is_random, rules.temperature, 1)
    gaps = jnp.abs(scores[best] - scores)  # No -0, whose bits are out of order.
    if method >= Method.TOP_P:
        gaps = _truncate(gaps, temperature, method, rules, batch)
    return jnp.where(is_random, _categorical(key, -gaps / temperature).astype(jnp.int32), best)


def count(counts: jax.Array, token: jax.Array, rules: Rules) -> jax.Array:
    """Adds `token`. A count never decays to 0, since the presence penalty lasts."""
    decayed = jnp.maximum(counts * rules.penalty_decay, np.finfo(np.float32).tiny)
    return jnp.where(counts > 0, decayed, 0) + (jnp.arange(len(counts)) == token)


def log_probability(logits: jax.Array, token: jax.Array) -> jax.Array:
    return logits[token] - jax.nn.logsumexp(logits)


def likeliest(logits: jax.Array, number: int) -> tuple[jax.Array, jax.Array]:
    """The best ids and their log-probabilities. They lie in as many of the best groups."""
    groups = _groups(logits, -jnp.inf)
    size = groups.shape[1]
    _, best_groups = jax.lax.top_k(groups.max(-1), min(number, len(groups)))
    values, places = jax.lax.top_k(groups[best_groups].ravel(), min(number, len(logits)))
    return best_groups[places // size] * size + places % size, values - jax.nn.logsumexp(logits)
