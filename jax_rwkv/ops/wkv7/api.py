"""The public WKV-7 functions: documentation, validation and the choice of implementation."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv.ops import _dispatch, _shapes
from jax_rwkv.ops._dispatch import Implementation
from jax_rwkv.ops._recurrence import step_in_pool
from jax_rwkv.ops._sharding import Placement
from jax_rwkv.ops.wkv7 import reference, xla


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
    _dispatch.check(op, implementation)
    inputs = _check_inputs(op, "B, T, H, N", r, log_decay, k, v, a, b)
    batch, time, heads, size = inputs[0].shape
    if state is not None:
        state = _shapes.state(
            op, state, "H, N, N", (batch, heads, size, size), "r", inputs[0].dtype
        )
    mask = _shapes.flags(op, "mask", mask, "B, T", (batch, time), "r")
    reset = _shapes.flags(op, "reset", reset, "B, T", (batch, time), "r")
    result: tuple[Array, Array] = _sequence(inputs, state, mask, reset, implementation)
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
    _dispatch.check(op, implementation)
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
    result: tuple[Array, Array] = _step(inputs, state, slots, reset, implementation)
    return result


def _check_inputs(op: str, axes: str, r: ArrayLike, w: ArrayLike, *kvab: ArrayLike) -> list[Array]:
    first, *rest = _shapes.activations(op, axes, dict(zip("rkvab", (r, *kvab), strict=True)))
    return [
        first,
        _shapes.coefficient(op, "log_decay", w, axes, first.shape, "r", first.dtype),
        *rest,
    ]


@partial(jax.jit, static_argnames="implementation")
def _sequence(inputs, state, mask, reset, implementation):
    batch, time, heads, size = inputs[0].shape
    shape = (batch, heads, size, size)
    place = Placement("wkv7", "BTHN", [*inputs, state, mask, reset])
    if mask is not None and reset is not None:
        reset = reset & mask
    state = (
        place.zeros("BHNN", shape, _shapes.state_dtype(inputs[0].dtype))
        if state is None
        else place.broadcast(state, "BHNN", shape)
    )
    if inputs[0].size == 0:
        return inputs[0], state
    run = reference.sequence if implementation == "reference" else xla.sequence
    return run(*inputs, state, mask, reset)


@partial(jax.jit, static_argnames="implementation")
def _step(inputs, state, slots, reset, implementation):
    batch, heads, size = inputs[0].shape
    shape = (batch, heads, size, size)
    place = Placement("wkv7_step", "BHN", [*inputs, state, slots, reset])
    if slots is None:
        state = (
            place.zeros("BHNN", shape, _shapes.state_dtype(inputs[0].dtype))
            if state is None
            else place.broadcast(state, "BHNN", shape)
        )
        return reference.step(*inputs, state, reset)
    return step_in_pool(lambda x, s: reference.step(*x, s, reset), inputs, state, slots)
