"""The public WKV-6 and WKV-5 functions: documentation and validation."""

from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops import checks
from jax_rwkv.ops.recurrence import Layout, Recurrence, head_limit, step_backends
from jax_rwkv.ops.wkv6 import cuda, reference, xla


def _recurrence(op: str) -> Recurrence:
    sequence, *steps = cuda.kernels(op)
    return Recurrence(
        Layout(inputs=("HN",) * 5, state="HNN", lead=(0, "r")),
        Backends(
            op,
            Backend("cuda", sequence, "cuda", head_limit),
            Backend("xla", xla.sequence),
            Backend("reference", reference.sequence),
        ),
        step_backends(op, reference.step, steps, head_limit),
    )


_WKV6, _WKV5 = _recurrence("wkv6"), _recurrence("wkv5")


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
) -> tuple[Array, Array]:
    """The RWKV-6 recurrence over a sequence.

    For each head and token, with `d = exp(log_decay)`::

        y = (S + diag(u) k v^T)^T r
        S = diag(d) S + k v^T

    Axes: B batch, T time, H heads, N head size.

    Args:
        r, k, v: [B, T, H, N], all bfloat16, float16, float32 or float64. Nothing is scaled.
        log_decay: [B, T, H, N], of that dtype or float32. At most 0, of any size, -inf included.
            For the official models' `w`, it is `-exp(w)`.
        u: [H, N], of that dtype or float32: the weight of a token's own key.
        state: [B, H, N, N] float32 (float64 beside float64), indexed [key, value]. None is the
            empty state. A batch of 1 is broadcast, and its gradient summed.
        mask: [B, T] bool. False marks padding: the token leaves the state untouched, and its
            output and gradients are 0 whatever its inputs hold.
        reset: [B, T] bool. True empties the state before that token. Ignored on padding.
        implementation: "cuda" (the kernel, or an error), "xla" (chunks of matrix products;
            supports forward mode), "reference" (a scan over tokens), or None for the kernel where
            the computation is lowered for CUDA and "xla" elsewhere.

    Returns:
        `y`, [B, T, H, N] in the dtype of `r`, and the final state, [B, H, N, N].

    Example:
        >>> one, u = jnp.ones((1, 4, 1, 1)), jnp.full((1, 1), 10.0)
        >>> reset = jnp.array([[False, False, False, True]])
        >>> y, state = jax_rwkv.wkv6(one, jnp.log(one / 2), one, one, u, reset=reset)
        >>> print(y.ravel())
        [10.  11.  11.5 10. ]
    """
    inputs = _check_inputs("wkv6", "B, T, H, N", "B, T, H, N", r, log_decay, k, v, u)
    return _WKV6.sequence(inputs, state, mask, reset, implementation)


def wkv6_step(
    r: ArrayLike,
    log_decay: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    u: ArrayLike,
    state: ArrayLike | None,
    *,
    slots: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One token of `wkv6`, for decoding. A donated state is updated in place.

    Args:
        r, log_decay, k, v: [B, H, N]; otherwise as for `wkv6`.
        u: [H, N].
        state: as for `wkv6`; with `slots`, a pool [P, H, N, N].
        slots: [B] int32, distinct. Row i reads and writes only `state[slots[i]]`. A slot outside
            0..P-1 marks an idle row: its output is 0 and nothing is written.
        reset: [B] bool. True empties the row's state first.
        implementation: as for `wkv6`.

    Returns:
        `y`, [B, H, N] in the dtype of `r`, and the new state or pool.

    Example:
        >>> one, u = jnp.ones((1, 1, 1)), jnp.zeros((1, 1))
        >>> y, state = jax_rwkv.wkv6_step(one, 0 * one, one, 3 * one, u, None)
        >>> y, state = jax_rwkv.wkv6_step(one, 0 * one, one, 4 * one, u, state)
        >>> print(y.ravel(), state.ravel())
        [3.] [7.]
    """
    inputs = _check_inputs("wkv6_step", "B, H, N", "B, H, N", r, log_decay, k, v, u)
    return _WKV6.step(inputs, state, slots, reset, implementation)


def wkv5(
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
) -> tuple[Array, Array]:
    """The RWKV-5 recurrence: `wkv6` with one `log_decay`, [H, N], for all rows and tokens.

    Example:
        >>> one, half = jnp.ones((1, 4, 1, 1)), jnp.full((1, 1), 0.5)
        >>> y, state = jax_rwkv.wkv5(one, jnp.log(half), one, one, u=0 * half)
        >>> print(y.ravel())
        [0.   1.   1.5  1.75]
    """
    inputs = _check_inputs("wkv5", "B, T, H, N", "H, N", r, log_decay, k, v, u)
    return _WKV5.sequence(inputs, state, mask, reset, implementation)


def wkv5_step(
    r: ArrayLike,
    log_decay: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    u: ArrayLike,
    state: ArrayLike | None,
    *,
    slots: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One token of `wkv5`: `wkv6_step` with one `log_decay`, [H, N], for all rows.

    Example:
        >>> one, zero, state = jnp.ones((1, 1, 1)), jnp.zeros((1, 1)), jnp.full((1, 1, 1, 1), 2.0)
        >>> y, state = jax_rwkv.wkv5_step(one, zero, one, one, zero, state)
        >>> print(y.ravel(), state.ravel())
        [2.] [3.]
    """
    inputs = _check_inputs("wkv5_step", "B, H, N", "H, N", r, log_decay, k, v, u)
    return _WKV5.step(inputs, state, slots, reset, implementation)


def _check_inputs(
    op: str,
    axes: str,
    decay_axes: str,
    r: ArrayLike,
    w: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    u: ArrayLike,
) -> list[Array]:
    r, k, v = checks.activations(op, axes, {"r": r, "k": k, "v": v})
    decay_shape = r.shape if decay_axes == axes else r.shape[-2:]
    w = checks.coefficient(op, "log_decay", w, decay_axes, decay_shape, "r", r.dtype)
    u = checks.coefficient(op, "u", u, "H, N", r.shape[-2:], "r", r.dtype)
    return [r, w, k, v, u]
