"""The public WKV-4 functions: documentation and validation."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops import checks
from jax_rwkv.ops.recurrence import Layout, Recurrence, step_backends
from jax_rwkv.ops.wkv4 import cuda, reference, xla


def _limit(inputs: Sequence[Array]) -> str | None:
    return dispatch.dtype_limit(inputs[1].dtype)


_WKV4 = Recurrence(
    Layout(inputs=("C",) * 4, state="3C", lead=(1, "k"), empty=reference.empty_of_zeros),
    Backends(
        "wkv4",
        Backend("cuda", cuda.sequence, "cuda", _limit),
        Backend("xla", xla.sequence),
        Backend("reference", reference.sequence),
    ),
    step_backends("wkv4", reference.step, (cuda.step, cuda.step_pooled), _limit),
)


def wkv4(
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
    """The RWKV-4 recurrence over a sequence.

    For each channel and token, with `d = exp(log_decay)`::

        y = (p + e^(u + k) v) / (q + e^(u + k))
        p = d p + e^k v
        q = d q + e^k

    Axes: B batch, T time, C channels.

    Args:
        log_decay: [C], of the dtype of `k` or float32. At most 0, of any size, -inf included. For
            the official models' `time_decay`, it is `-exp(time_decay)`.
        k, v: [B, T, C], both bfloat16, float16, float32 or float64. Keys may be in the hundreds.
        u: [C], of that dtype or float32: added to a token's own key.
        state: [B, 3, C] float32 (float64 beside float64): `(p', q', m)` with `p = p' e^m` and
            `q = q' e^m`, the official runtime's `(aa, bb, pp)`. None is the empty state,
            `(0, 0, -1e38)`. A batch of 1 is broadcast, and its gradient summed.
        mask: [B, T] bool. False marks padding: the token leaves the state untouched, and its
            output and gradients are 0 whatever its inputs hold.
        reset: [B, T] bool. True empties the state before that token. Ignored on padding.
        implementation: "cuda" (the kernel, or an error), "xla" (associative scans of chunks;
            supports forward mode), "reference" (a scan over tokens), or None for the kernel where
            the computation is lowered for CUDA and "xla" elsewhere.

    Returns:
        `y`, [B, T, C] in the dtype of `k`, and the final state, [B, 3, C].

    Example:
        >>> v, zero = jnp.array([2.0, 4.0, 9.0]).reshape(1, 3, 1), jnp.zeros(1)
        >>> y, state = jax_rwkv.wkv4(zero, 0 * v, v, zero)  # Equal keys and no decay: the mean.
        >>> print(y.ravel())
        [2. 3. 5.]
    """
    inputs = _check_inputs("wkv4", "B, T, C", log_decay, k, v, u)
    return _WKV4.sequence(inputs, state, mask, reset, implementation)


def wkv4_step(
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
    """One token of `wkv4`, for decoding. A donated state is updated in place.

    Args:
        log_decay, u: [C].
        k, v: [B, C]; otherwise as for `wkv4`.
        state: as for `wkv4`; with `slots`, a pool [P, 3, C].
        slots: [B] int32, distinct. Row i reads and writes only `state[slots[i]]`. A slot outside
            0..P-1 marks an idle row: its output is 0 and nothing is written.
        reset: [B] bool. True empties the row's state first.
        implementation: as for `wkv4`.

    Returns:
        `y`, [B, C] in the dtype of `k`, and the new state or pool.

    Example:
        >>> one, zero = jnp.ones((1, 1)), jnp.zeros(1)
        >>> y, state = jax_rwkv.wkv4_step(zero, one, 2 * one, zero, None)
        >>> y, state = jax_rwkv.wkv4_step(zero, one, 4 * one, zero, state)
        >>> print(y, state.shape)
        [[3.]] (1, 3, 1)
    """
    inputs = _check_inputs("wkv4_step", "B, C", log_decay, k, v, u)
    return _WKV4.step(inputs, state, slots, reset, implementation)


def _check_inputs(
    op: str, axes: str, w: ArrayLike, k: ArrayLike, v: ArrayLike, u: ArrayLike
) -> list[Array]:
    k, v = checks.activations(op, axes, {"k": k, "v": v})
    w = checks.coefficient(op, "log_decay", w, "C", k.shape[-1:], "k", k.dtype)
    u = checks.coefficient(op, "u", u, "C", k.shape[-1:], "k", k.dtype)
    return [w, k, v, u]
