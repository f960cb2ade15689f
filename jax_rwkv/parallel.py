"""A recurrence over a sequence that is split across devices, inside `jax.shard_map`.

A stretch of tokens maps the state on entry linearly: `S -> P S + Q`, and its outputs are those
from an empty state plus `R S`. So every device works out P, Q and R for its own piece at once. A
prefix scan over P and Q, in log2(devices) rounds, then gives each its true state on entry. Only
arrays of the state's size ever travel.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rwkv._binding import common_placement, varying_axes
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops import checks
from jax_rwkv.ops.delta_rule.api import delta_rule as _local_delta_rule
from jax_rwkv.ops.recurrence import expand, keep
from jax_rwkv.ops.wkv6.api import wkv6 as _local_wkv6
from jax_rwkv.ops.wkv7.api import wkv7 as _local_wkv7

__all__ = ["delta_rule", "wkv6", "wkv7"]


def wkv7(
    r: ArrayLike,
    log_decay: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
    axis_name: Hashable = "time",
) -> tuple[Array, Array]:
    """`jax_rwkv.wkv7`, where device i along `axis_name` holds the i-th piece of the sequence.

    The inputs, `mask`, `reset` and `y` are a device's own piece. The initial and the final state
    are the whole sequence's, and the same on all devices along the axis. A device runs the plain
    op twice over its piece.

    Example:
        >>> mesh, pieces = jax.sharding.Mesh(jax.devices()[:2], "time"), jax.P(None, "time")
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=pieces, out_specs=(pieces, jax.P()))
        ... def count(one):
        ...     return jax_rwkv.parallel.wkv7(one, 0 * one, one, one, 0 * one, 0 * one)
        >>> y, state = count(jnp.ones((1, 4, 1, 1)))
        >>> print(y.ravel())
        [1. 2. 3. 4.]
    """
    op = "parallel.wkv7"
    _check_axis(op, axis_name)
    y, added = _local_wkv7(
        r, log_decay, k, v, a, b, mask=mask, reset=reset, implementation=implementation
    )
    tokens = _Tokens.of(y, mask, reset)
    state = _check_state(op, state, y, added, axis_name)
    if y.size == 0:
        return y, _from_last_device(state, axis_name)
    # With nothing written, an identity state turns into P, and the outputs are R.
    nothing, identity = jnp.zeros_like(y), jnp.broadcast_to(_identity(added), (1, *added.shape[1:]))
    seen = None if mask is None and reset is None else tokens.sees_entry
    queries, transition = _local_wkv7(
        r, log_decay, nothing, nothing, a, b, identity, mask=seen, implementation=implementation
    )
    return _connect(y, queries, transition, added, tokens, state, axis_name)


def wkv6(
    r: ArrayLike,
    log_decay: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    u: ArrayLike,
    state: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
    axis_name: Hashable = "time",
) -> tuple[Array, Array]:
    """`jax_rwkv.wkv6` over pieces of a sequence, as `wkv7` here. The plain op runs once.

    Example:
        >>> mesh, pieces = jax.sharding.Mesh(jax.devices()[:2], "time"), jax.P(None, "time")
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=pieces, out_specs=(pieces, jax.P()))
        ... def count(one):
        ...     return jax_rwkv.parallel.wkv6(one, 0 * one, one, one, u=jnp.ones((1, 1)))
        >>> y, state = count(jnp.ones((1, 4, 1, 1)))
        >>> print(y.ravel())
        [1. 2. 3. 4.]
    """
    op = "parallel.wkv6"
    _check_axis(op, axis_name)
    y, added = _local_wkv6(
        r, log_decay, k, v, u, mask=mask, reset=reset, implementation=implementation
    )
    tokens = _Tokens.of(y, mask, reset)
    state = _check_state(op, state, y, added, axis_name)
    if y.size == 0:
        return y, _from_last_device(state, axis_name)
    # P is diagonal: the decay alone.
    r, w = (keep(tokens.sees_entry, jnp.asarray(x)).astype(added.dtype) for x in (r, log_decay))
    decay = jnp.exp(jnp.cumsum(jnp.pad(w, [(0, 0), (1, 0), (0, 0), (0, 0)]), axis=1))
    transition = decay[:, -1, :, :, None] * _identity(added)
    return _connect(y, r * decay[:, :-1], transition, added, tokens, state, axis_name)


def delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    state: ArrayLike | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
    axis_name: Hashable = "time",
) -> tuple[Array, Array]:
    """`jax_rwkv.delta_rule` over pieces of a sequence, as `wkv7` here.

    Example:
        >>> mesh, pieces = jax.sharding.Mesh(jax.devices()[:2], "time"), jax.P(None, "time")
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=pieces, out_specs=(pieces, jax.P()))
        ... def approach(one):
        ...     return jax_rwkv.parallel.delta_rule(one, one, 16 * one, None, one[..., 0] / 2)
        >>> y, state = approach(jnp.ones((1, 4, 1, 1)))
        >>> print(y.ravel())
        [ 8. 12. 14. 15.]
    """
    op = "parallel.delta_rule"
    _check_axis(op, axis_name)
    local = partial(
        _local_delta_rule, q, k, scale=scale, normalize=normalize, implementation=implementation
    )
    y, added = local(v, log_decay, beta, mask=mask, reset=reset)
    tokens = _Tokens.of(y, mask, reset)
    state = _check_state(op, state, y, added, axis_name, "H, K, V", "v")
    if y.size == 0:
        return y, _from_last_device(state, axis_name)
    heads, keys = added.shape[1:3]
    nothing = common_placement(op, "BTHV", [y]).zeros("BTHK", (*y.shape[:3], keys), y.dtype)
    identity = jnp.broadcast_to(_identity(added), (1, heads, keys, keys))
    seen = None if mask is None and reset is None else tokens.sees_entry
    queries, transition = local(nothing, log_decay, beta, identity, mask=seen)
    return _connect(y, queries, transition, added, tokens, state, axis_name)


class _Tokens(NamedTuple):
    """A piece's flags, each [B, T]."""

    real: Array
    reset: Array

    @classmethod
    def of(cls, y: Array, mask: ArrayLike | None, reset: ArrayLike | None) -> "_Tokens":
        placement = common_placement("parallel", "BTHN", [y])
        none = placement.zeros("BT", y.shape[:2], bool)
        real = ~none if mask is None else placement.put(jnp.asarray(mask), "BT")
        return cls(real, none if reset is None else real & placement.put(jnp.asarray(reset), "BT"))

    @property
    def sees_entry(self) -> Array:
        """The tokens that the state on entry reaches."""
        return self.real & (jnp.cumsum(self.reset, 1, jnp.int32) == 0)


class _Stretch(NamedTuple):
    """What consecutive tokens do to the state before them."""

    transition: Array  # P, [B, H, K, K].
    added: Array  # Q, [B, H, K, V].
    has_reset: Array  # [B]. Selecting, unlike a P of 0, also clears NaN.
    has_token: Array  # [B]. Padding leaves a state as it is, whatever that holds.

    def apply(self, state: Array) -> Array:
        moved = self._move(state) + self.added
        return jnp.where(expand(self.has_token, state), moved, state)

    def after(self, early: "_Stretch") -> "_Stretch":
        return _Stretch(
            self._move(early.transition),
            self.apply(early.added),
            early.has_reset | self.has_reset,
            early.has_token | self.has_token,
        )

    def _move(self, matrix: Array) -> Array:
        carried = ~self.has_reset
        return _product(
            keep(carried, self.transition), keep(carried, matrix), lax.Precision.HIGHEST
        )


def _connect(
    y: Array,
    queries: Array,
    transition: Array,
    added: Array,
    tokens: _Tokens,
    state: Array,
    axis_name: Hashable,
) -> tuple[Array, Array]:
    """Turns a piece's results from an empty state into those of the whole sequence."""
    count, index = lax.axis_size(axis_name), lax.axis_index(axis_name)

    def from_earlier(x: Any, distance: int) -> Any:
        return lax.ppermute(x, axis_name, [(i, (i + distance) % count) for i in range(count)])

    so_far = _Stretch(transition, added, tokens.reset.any(1), tokens.real.any(1))
    for distance in (1 << level for level in range((count - 1).bit_length())):
        joined = so_far.after(from_earlier(so_far, distance))
        pairs = zip(joined, so_far, strict=True)
        so_far = _Stretch._make(jnp.where(index >= distance, *pair) for pair in pairs)
    leaving = so_far.apply(state)
    entry = jnp.where(index > 0, from_earlier(leaving, 1), state)
    final = _from_last_device(leaving, axis_name)

    queries = queries.astype(entry.dtype).swapaxes(1, 2)
    # HIGH is TF32 on a GPU and three passes on a TPU: finer than either 16-bit type.
    precision = lax.Precision.HIGH if y.dtype.itemsize == 2 else lax.Precision.HIGHEST
    read = _product(queries, entry, precision).swapaxes(1, 2)
    return (y.astype(read.dtype) + keep(tokens.sees_entry, read)).astype(y.dtype), final


def _from_last_device(x: Array, axis_name: Hashable) -> Array:
    is_last = lax.axis_index(axis_name) == lax.axis_size(axis_name) - 1
    shared: Array = lax.psum(jnp.where(is_last, x, 0), axis_name)
    return shared


def _product(left: Array, right: Array, precision: lax.Precision) -> Array:
    """A matrix product whose NaN stays out of the gradients, where it would cross documents."""
    rows, columns = jnp.isfinite(left).all(-1)[..., None], jnp.isfinite(right).all(-2)[..., None, :]
    clean = jnp.matmul(jnp.where(rows, left, 0), jnp.where(columns, right, 0), precision=precision)
    return jnp.where(rows & columns, clean, jnp.nan)


def _identity(like: Array) -> Array:
    return jnp.eye(like.shape[-2], dtype=like.dtype)[None, None]


def _check_axis(op: str, axis_name: Hashable) -> None:
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{op}: there is no mapped axis named {axis_name!r}. Call it inside jax.shard_map, "
            "and pass as axis_name the mesh axis that splits T."
        ) from None


def _check_state(
    op: str,
    state: ArrayLike | None,
    y: Array,
    added: Array,
    axis_name: Hashable,
    axes: str = "H, N, N",
    lead: str = "r",
) -> Array:
    """The initial state, with a copy for each row."""
    if state is None:
        return jnp.zeros_like(added)
    state = checks.state(op, state, axes, added.shape, lead, y.dtype)
    if varying_axes(jax.typeof(state)) & set(jax.tree.leaves(axis_name)):
        raise ValueError(
            f"{op}: state is that of the whole sequence, so it must be the same on all devices "
            f"along {axis_name!r}. Leave that axis out of its in_specs."
        )
    return common_placement(op, "BHNN", [added, state]).broadcast(state, "BHNN", added.shape)
