"""The public WKV-7 functions: documentation, validation and the choice of implementation."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv.ops import _dispatch, _shapes
from jax_rwkv.ops._dispatch import Implementation, Plan
from jax_rwkv.ops._recurrence import or_empty
from jax_rwkv.ops._sharding import common_placement
from jax_rwkv.ops.wkv7 import cuda, reference, xla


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
    """
    op = "wkv7"
    inputs = _check_inputs(op, "B, T, H, N", r, log_decay, k, v, a, b)
    batch, time, heads, size = inputs[0].shape
    if state is not None:
        state = _shapes.state(
            op, state, "H, N, N", (batch, heads, size, size), "r", inputs[0].dtype
        )
    mask = _shapes.flags(op, "mask", mask, "B, T", (batch, time), "r")
    reset = _shapes.flags(op, "reset", reset, "B, T", (batch, time), "r")
    plan = _dispatch.plan(op, implementation, _dispatch.head_limit(size, inputs[0].dtype))
    result: tuple[Array, Array] = _sequence(inputs, state, mask, reset, plan)
    return result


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
    """
    op = "wkv7_step"
    inputs = _check_inputs(op, "B, H, N", r, log_decay, k, v, a, b)
    batch, heads, size = inputs[0].shape
    if state is not None:
        shape, pooled = (batch, heads, size, size), slots is not None
        state = _shapes.state(op, state, "H, N, N", shape, "r", inputs[0].dtype, pooled=pooled)
    if slots is not None:
        if state is None:
            raise ValueError(f"{op}: with slots, state must be a pool [P, H, N, N]; got None.")
        slots = _shapes.slots(op, slots, batch, state.shape[0], "r")
    reset = _shapes.flags(op, "reset", reset, "B", (batch,), "r")
    plan = _dispatch.plan(op, implementation, _dispatch.head_limit(size, inputs[0].dtype))
    result: tuple[Array, Array] = _step(inputs, state, slots, reset, plan)
    return result


def default_implementation(head_size: int, dtype: DTypeLike) -> tuple[Implementation, str]:
    """What `implementation=None` runs for such heads on the default device, and why."""
    return _dispatch.default_implementation(_dispatch.head_limit(head_size, dtype))


def _check_inputs(op: str, axes: str, r: ArrayLike, w: ArrayLike, *kvab: ArrayLike) -> list[Array]:
    first, *rest = _shapes.activations(op, axes, dict(zip("rkvab", (r, *kvab), strict=True)))
    return [
        first,
        _shapes.coefficient(op, "log_decay", w, axes, first.shape, "r", first.dtype),
        *rest,
    ]


@partial(jax.jit, static_argnames="plan")
def _sequence(
    inputs: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    plan: Plan,
) -> tuple[Array, Array]:
    placement = common_placement("wkv7", "BTHN", [*inputs, state, mask, reset])
    r, w, k, v, a, b = (placement.put(x, "BTHN") for x in inputs)
    batch, _, heads, size = r.shape
    if state is not None:
        state = placement.broadcast(state, "BHNN", (batch, heads, size, size))
    mask, reset = (placement.put_optional(x, "BT") for x in (mask, reset))
    if mask is not None and reset is not None:
        reset &= mask
    if r.size == 0:
        return jnp.zeros_like(r), or_empty(state, r, "THN")
    r = _dispatch.warn_on_gpu("wkv7", plan, r)
    run: dict[Implementation, Callable[..., Sequence[Array]]] = {
        "cuda": partial(cuda.sequence, required=plan.required),
        "xla": xla.sequence,
        "reference": reference.sequence,
    }
    y, state = run[plan.implementation](r, w, k, v, a, b, state, mask, reset)
    return y, state


@partial(jax.jit, static_argnames="plan")
def _step(
    inputs: Sequence[Array],
    state: Array | None,
    slots: Array | None,
    reset: Array | None,
    plan: Plan,
) -> tuple[Array, Array]:
    placement = common_placement("wkv7_step", "BHN", [*inputs, state, slots, reset])
    row = "B" if slots is None else "_"  # Any row may use any slot, so a pool's rows stay together.
    r, w, k, v, a, b = (placement.put(x, f"{row}HN") for x in inputs)
    reset = placement.put_optional(reset, row)
    state = or_empty(state, r, "HN")
    fallback: Callable[..., Sequence[Array]]
    if slots is None:
        kernel, fallback, pooling = cuda.step, reference.step, []
        state = placement.broadcast(state, "BHNN", (*r.shape, r.shape[-1]))
    else:
        state = placement.put(state, "PHNN")
        kernel, fallback, pooling = (
            cuda.step_pooled,
            reference.step_pooled,
            [placement.put(slots, row)],
        )
    if r.size == 0 or state.size == 0:
        return placement.put(jnp.zeros_like(r), "BHN"), state
    r = _dispatch.warn_on_gpu("wkv7_step", plan, r)
    # One token has no chunks, so "xla" is the definition.
    run = partial(kernel, required=plan.required) if plan.implementation == "cuda" else fallback
    y, state = run(r, w, k, v, a, b, state, reset, *pooling)
    return placement.put(y, "BHN"), state
