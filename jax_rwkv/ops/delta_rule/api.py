"""The public delta-rule functions: documentation, validation and the choice of implementation."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops import checks
from jax_rwkv.ops.delta_rule import cuda, reference, xla
from jax_rwkv.ops.delta_rule._heads import for_each_head
from jax_rwkv.ops.recurrence import Layout, Recurrence, step_backends

_DELTA_RULE = Recurrence(
    Layout(inputs=("HK", "HK", "HV", "HD", "HD"), state="HKV", lead=(2, "v")),
    Backends(
        "delta_rule",
        Backend("cuda", cuda.sequence, "cuda", cuda.limit),
        Backend("xla", xla.sequence),
        Backend("reference", reference.sequence),
    ),
    step_backends("delta_rule", reference.step, (cuda.step, cuda.step_pooled), cuda.limit),
)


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
) -> tuple[Array, Array]:
    """The recurrence of DeltaNet, Gated DeltaNet and KDA over a sequence.

    For each head and token::

        S = diag(exp(log_decay)) S
        S = S + beta k (v - S^T k)^T
        y = S^T (scale q)

    Axes: B batch, T time, H heads, G key heads, K key size, V value size.

    Args:
        q, k: [B, T, G, K], bfloat16, float16, float32 or float64. G divides H, and head h uses
            key head `h // (H // G)`.
        v: [B, T, H, V], of the same dtype.
        log_decay: None (DeltaNet), [B, T, H] (Gated DeltaNet) or [B, T, H, K] (KDA), of that dtype
            or float32. At most 0, of any size, -inf included.
        beta: [B, T, H], of that dtype or float32, from 0 to 2.
        state: [B, H, K, V] float32 (float64 beside float64). None is the empty state. A batch of 1
            is broadcast, and its gradient summed.
        scale: a Python number, by default `K ** -0.5`.
        normalize: whether q and k first become `x / sqrt(sum(x^2) + 1e-6)`. Without it, keep
            `beta * sum(k^2)` at most 2, or the state grows without bound.
        mask, reset, implementation: as for `wkv7`. The kernel takes K up to 128 and V up to 256.

    Returns:
        `y`, [B, T, H, V] in the dtype of `v`, and the final state, [B, H, K, V].

    Example:
        >>> q = k = jnp.ones((1, 10, 2, 16))
        >>> v, beta = jnp.ones((1, 10, 4, 32)), jnp.full((1, 10, 4), 0.5)
        >>> y, state = jax_rwkv.delta_rule(q, k, v, -0.1 * beta, beta, normalize=True)
        >>> y.shape, state.shape
        ((1, 10, 4, 32), (1, 4, 16, 32))
    """
    inputs = _check_inputs("delta_rule", "B, T", q, k, v, log_decay, beta)
    options = _check_options("delta_rule", inputs, scale, normalize)
    return _DELTA_RULE.sequence(inputs, state, mask, reset, implementation, **options)


def delta_rule_step(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    state: ArrayLike | None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    slots: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One token of `delta_rule`, for decoding. A donated state is updated in place.

    Args:
        q, k, v, log_decay, beta: as for `delta_rule`, without the axis T.
        state: as for `delta_rule`; with `slots`, a pool [P, H, K, V].
        scale, normalize, implementation: as for `delta_rule`.
        slots, reset: as for `wkv7_step`.

    Returns:
        `y`, [B, H, V] in the dtype of `v`, and the new state or pool.

    Example:
        >>> q = k = v = jnp.ones((3, 4, 16))
        >>> y, state = jax_rwkv.delta_rule_step(q, k, v, None, jnp.ones((3, 4)), None)
        >>> y.shape, state.shape
        ((3, 4, 16), (3, 4, 16, 16))
    """
    inputs = _check_inputs("delta_rule_step", "B", q, k, v, log_decay, beta)
    options = _check_options("delta_rule_step", inputs, scale, normalize)
    return _DELTA_RULE.step(inputs, state, slots, reset, implementation, **options)


def _check_inputs(
    op: str, rows: str, q: ArrayLike, k: ArrayLike, v: ArrayLike, w: ArrayLike | None, b: ArrayLike
) -> list[Array]:
    """Gives the log decay and beta a last axis."""
    q, k = checks.activations(op, f"{rows}, G, K", {"q": q, "k": k})
    (v,) = checks.activations(op, f"{rows}, H, V", {"v": v})
    checks.check_shape(op, "v", v, f"{rows}, H, V", (*q.shape[:-2], *v.shape[-2:]), "q")
    if v.dtype != q.dtype:
        raise TypeError(
            f"{op}: v must be {q.dtype} to match q; got {v.dtype}. Cast q, k, v to one dtype."
        )
    groups, heads = q.shape[-2], v.shape[-2]
    if heads != groups and (groups == 0 or heads % groups):
        raise ValueError(f"{op}: the heads of q and k must divide v's {heads}; got {groups}.")

    beta = checks.coefficient(op, "beta", b, f"{rows}, H", v.shape[:-1], "v", v.dtype)[..., None]
    if w is None:
        w = jnp.zeros_like(beta)
    elif (w := checks.as_array(op, "log_decay", w)).ndim < v.ndim:
        w = checks.coefficient(op, "log_decay", w, f"{rows}, H", v.shape[:-1], "v", v.dtype)
        w = w[..., None]
    else:
        shape = (*v.shape[:-1], k.shape[-1])
        w = checks.coefficient(
            op, "log_decay", w, f"{rows}, H] or [{rows}, H, K", shape, "v", v.dtype
        )
    return [*(_for_each_shard(x, v) for x in (q, k)), v, w, beta]


def _for_each_shard(x: Array, v: Array) -> Array:
    """Repeats the key heads if an explicit mesh splits the heads of one group."""
    sharding = jax.typeof(v).sharding
    names = jax.tree.leaves(tuple(sharding.spec)[-2])
    if x.shape[-2] % math.prod(sharding.mesh.shape[name] for name in names) == 0:
        return x
    return for_each_head(x, v)


def _check_options(
    op: str, inputs: Sequence[Array], scale: float | None, normalize: bool
) -> dict[str, Any]:
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"{op}: normalize must be True or False; got {type(normalize).__name__}.")
    if scale is None:
        scale = max(inputs[0].shape[-1], 1) ** -0.5
    return {
        "scale": checks.number(op, "scale", scale, may_be_zero=True),
        "normalize": bool(normalize),
    }
