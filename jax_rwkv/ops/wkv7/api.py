"""The public WKV-7 functions: documentation, validation and the choice of implementation."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv._binding import Backend, Backends, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops import checks
from jax_rwkv.ops.recurrence import Layout, Recurrence, head_limit, step_backends
from jax_rwkv.ops.wkv7 import cuda, reference, xla

_WKV7 = Recurrence(
    Layout(inputs=("HN",) * 6, state="HNN", lead=(0, "r")),
    Backends(
        "wkv7",
        Backend("cuda", cuda.sequence, "cuda", head_limit),
        Backend("xla", xla.sequence),
        Backend("reference", reference.sequence),
    ),
    step_backends("wkv7", reference.step, (cuda.step, cuda.step_pooled), head_limit),
)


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
) -> tuple[Array, Array]:
    """The RWKV-7 recurrence over a sequence.

    For each head and token, with `d = exp(log_decay)` and both terms taken from the old `S`::

        S = diag(d) S + b (a^T S) + k v^T
        y = S^T r

    Axes: B batch, T time, H heads, N head size.

    Args:
        r, k, v, a, b: [B, T, H, N], all bfloat16, float16, float32 or float64. Nothing is scaled.
        log_decay: [B, T, H, N], of that dtype or float32. At most 0, of any size, -inf included.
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
        >>> one = jnp.ones((1, 3, 1, 1))  # Each token removes half of the state, and adds 1.
        >>> y, state = jax_rwkv.wkv7(one, 0 * one, one, one, a=-one, b=one / 2)
        >>> print(y.ravel(), state.shape)
        [1.   1.5  1.75] (1, 1, 1, 1)
    """
    inputs = _check_inputs("wkv7", "B, T, H, N", r, log_decay, k, v, a, b)
    return _WKV7.sequence(inputs, state, mask, reset, implementation)


def wkv7_step(
    r: ArrayLike,
    log_decay: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None,
    *,
    slots: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One token of `wkv7`, for decoding. A donated state is updated in place.

    Args:
        r, log_decay, k, v, a, b: [B, H, N]; otherwise as for `wkv7`.
        state: as for `wkv7`; with `slots`, a pool [P, H, N, N].
        slots: [B] int32, distinct. Row i reads and writes only `state[slots[i]]`. A slot outside
            0..P-1 marks an idle row: its output is 0 and nothing is written.
        reset: [B] bool. True empties the row's state first.
        implementation: as for `wkv7`.

    Returns:
        `y`, [B, H, N] in the dtype of `r`, and the new state or pool.

    Example:
        >>> one, pool = jnp.ones((1, 1, 1)), jnp.full((3, 1, 1, 1), 8.0)
        >>> inputs = one, 0 * one, one, one, -one, one / 2
        >>> y, pool = jax_rwkv.wkv7_step(*inputs, pool, slots=jnp.array([2]))
        >>> print(y.ravel(), pool.ravel())
        [5.] [8. 8. 5.]
    """
    inputs = _check_inputs("wkv7_step", "B, H, N", r, log_decay, k, v, a, b)
    return _WKV7.step(inputs, state, slots, reset, implementation)


def default_implementation(head_size: int, dtype: DTypeLike) -> tuple[Implementation, str]:
    """What `implementation=None` runs for such heads on the default device, and why."""
    return dispatch.default_implementation(dispatch.head_limit(head_size, dtype))


def _check_inputs(op: str, axes: str, r: ArrayLike, w: ArrayLike, *kvab: ArrayLike) -> list[Array]:
    first, *rest = checks.activations(op, axes, dict(zip("rkvab", (r, *kvab), strict=True)))
    return [
        first,
        checks.coefficient(op, "log_decay", w, axes, first.shape, "r", first.dtype),
        *rest,
    ]
