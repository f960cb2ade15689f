"""Draws and counts a token for each row of a batch: `_draw.py` under `vmap`, or as one kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_rwkv import Implementation
from jax_rwkv._binding import Kernel, custom_call, dispatch
from jax_rwkv.generation import _draw
from jax_rwkv.generation._sampling import Method, Rules
from jax_rwkv.ops.recurrence import PoolRows


def rows_of(pools: Any, slots: Array | None) -> Any:
    return pools if slots is None else jax.tree.map(PoolRows(slots).read, pools)


def with_rows(pools: Any, slots: Array | None, rows: Any) -> Any:
    return rows if slots is None else jax.tree.map(PoolRows(slots).write, pools, rows)


def draw_rows(
    keys: Array,
    slots: Array | None,
    logits: Array,
    counts: Array,
    rules: Rules,
    method: Method,
    implementation: Implementation | None,
) -> list[Array]:
    """Each row's token, its log-probability and whether its logits are finite; then new `counts`.

    `keys` has the data of a key for each row. With `slots`, the other arrays are pools.
    """
    plan = dispatch.plan("draw", implementation, None)
    if plan.implementation != "cuda":
        return _one_by_one(keys, slots, logits, counts, *rules, method=method)
    return _kernel(keys, slots, logits, counts, *rules, required=plan.required, method=method)


def _one_by_one(
    keys: Array, slots: Array | None, logits: Array, counts: Array, *fields: Array, method: Method
) -> list[Array]:
    def one_row(key: Array, logits: Array, counts: Array, rules: Rules) -> tuple[Array, ...]:
        token = _draw.draw(logits, counts, jax.random.wrap_key_data(key), method, rules, len(keys))
        log_probability, finite = _draw.log_probability(logits, token), jnp.isfinite(logits).all()
        return token, log_probability, finite, _draw.count(counts, token, rules)

    logits, own_counts, rules = rows_of((logits, counts, Rules(*fields)), slots)
    if slots is not None:
        logits, own_counts, banned = _draw.stored((logits, own_counts, rules.banned))
        rules = rules._replace(banned=banned)
    *results, own_counts = jax.vmap(one_row)(keys, logits, own_counts, rules)
    return [*results, with_rows(counts, slots, own_counts)]


def _at_once(
    keys: Array, slots: Array | None, logits: Array, counts: Array, *fields: Array, method: Method
) -> list[Array]:
    """Each row runs the stages that its own rules need, so `method` does not matter."""
    rules, rows, vocab_size = Rules(*fields), len(keys), logits.shape[1]
    group_size = math.isqrt(vocab_size)

    def noise(key: Array) -> list[Array]:  # That of `_draw._categorical`.
        keys, sizes = jax.random.split(key), (-(-vocab_size // group_size), group_size)
        return [jax.random.gumbel(keys[i], (size,), jnp.float32) for i, size in enumerate(sizes)]

    slots = jnp.arange(rows, dtype=jnp.int32) if slots is None else slots
    noises = jax.vmap(noise)(jax.random.wrap_key_data(keys))
    operands = slots, *noises, logits, counts, rules.banned, *rules[:7]
    *results, _, counts = custom_call(
        "jax_rwkv_draw",
        [("X" * x.ndim, x) for x in operands],
        [
            *(("X", (rows,), dtype) for dtype in (jnp.int32, jnp.float32, jnp.bool_)),
            ("XX", (rows, vocab_size), jnp.float32),
            ("XX", counts.shape, jnp.float32),
        ],
        aliases={4: 4},
    )
    return [*results, counts]


_kernel = Kernel("draw", fallback=_one_by_one, infer=_at_once)
