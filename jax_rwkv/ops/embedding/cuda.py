"""A gather, whose transpose sums each id's rows in order. XLA's scatter adds them atomically."""

import string
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_rwkv._binding import (
    Axes,
    LinearKernel,
    common_placement,
    custom_call,
    dispatch,
    split_call,
)
from jax_rwkv._binding.dispatch import Implementation

OP = "embedding"


def embed(
    table: Array,
    ids: Array,
    *,
    out_sharding: NamedSharding | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """The rows of `table` [V, C] at `ids`. An id outside it gives NaN."""
    table = jnp.asarray(table)  # A model's may be NumPy's.
    ids = ids.astype(int)  # Wide enough to compare with V.
    valid = (ids >= 0) & (ids < len(table))
    # Left to itself, indexing would wrap a negative id to a real token.
    ids = jnp.where(valid, ids, 0).astype(jnp.int32)
    plan = dispatch.plan(OP, implementation, dispatch.dtype_limit(table.dtype))
    is_explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in (table, ids))
    if plan.implementation != "cuda" or is_explicit or ids.size == 0:
        rows = table.at[ids].get(out_sharding=out_sharding)
    else:
        table = common_placement(OP, "", [table, ids]).put(table, "")
        (rows,) = _kernel(table, ids, required=plan.required, entries=len(table))
    # This also has any `vmap` of the ids map the cotangent, which the transpose relies on.
    return jnp.where(valid[..., None], rows, jnp.nan)


def _scatter(rows: Array, ids: Array, entries: int) -> Array:
    """The definition."""
    zeros = jnp.zeros_like(rows, jnp.float32, (entries, rows.shape[-1]))
    return zeros.at[ids].add(rows.astype(jnp.float32)).astype(rows.dtype)


def _sum_in_order(rows: Array, ids: Array, entries: int) -> Array:
    def part(rows: Array, ids: Array, wanted: Array, dtype: DTypeLike = rows.dtype) -> list[Array]:
        ids, order = lax.sort_key_val(ids.ravel(), jnp.arange(ids.size, dtype=jnp.int32))
        starts, ends = (
            jnp.searchsorted(ids, wanted, side, method="scan_unrolled").astype(jnp.int32)
            for side in ("left", "right")
        )
        width = rows.shape[-1]
        (sums,) = custom_call(
            "jax_rwkv_embedding_gradient",
            [("NC", rows.reshape(-1, width)), ("N", order), ("V", starts), ("V", ends)],
            [("VC", (len(wanted), width), jnp.float32)],
        )
        return [sums.astype(dtype)]

    tokens = string.ascii_lowercase[: ids.ndim]
    axes = Axes((f"{tokens}C", tokens, "V"), ("VC",), free=f"{tokens}VC")
    return split_call(part, [rows, ids, jnp.arange(entries, dtype=jnp.int32)], axes)[0]


def _oriented(
    add: Callable[[Array, Array, int], Array],
    x: Array,
    ids: Array,
    *,
    entries: int,
    transposed: bool,
) -> list[Array]:
    return [add(x, ids, entries) if transposed else x.at[ids].get(mode="promise_in_bounds")]


_kernel = LinearKernel(
    OP, fallback=partial(_oriented, _scatter), infer=partial(_oriented, _sum_in_order), shared=(0,)
)
