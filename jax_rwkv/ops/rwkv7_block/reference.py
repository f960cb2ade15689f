"""The definitions. Any batch axes may lead; a parameter has them too, if only of size 1."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.recurrence import keep

LAYER_NORM_EPSILON = 1e-5
HEAD_NORM_EPSILON = 64e-5
STRONGEST_LOG_DECAY = -math.exp(-0.5)
SMALLEST_KEY_NORM = 1e-12
ACTIVATIONS = {"n": lambda x: x, "t": jnp.tanh, "s": jax.nn.sigmoid}


def standardise(x: Array, epsilon: float) -> Array:
    x = x.astype(state_dtype(x.dtype))
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)


def token_shift(
    x: Array, carried: Array, mask: Array | None, reset: Array | None
) -> tuple[Array, Array]:
    """Gives each token of `x` [..., T, C] the real token before it, or zero after a reset.

    `carried` [..., C] stands before the first token. Also returns what to carry to the next call.
    """
    history = jnp.concatenate([carried[..., None, :].astype(x.dtype), x], axis=-2)
    if mask is not None:
        # Fill each pad with the latest real token, so that a shift by one skips the padding.
        time = mask.ndim - 1
        real = jnp.pad(mask, [(0, 0)] * time + [(1, 0)])
        positions = lax.expand_dims(jnp.arange(real.shape[-1]), range(time))
        latest = lax.cummax(jnp.where(real, positions, 0), axis=time)
        history = jnp.take_along_axis(history, latest[..., None], -2, mode="promise_in_bounds")
    previous = keep(None if reset is None else ~reset, keep(mask, history[..., :-1, :]))
    return previous, history[..., -1, :].astype(carried.dtype)


def norm_and_mix(
    x: Array,
    update: Array | None,
    carried: Array,
    mask: Array | None,
    reset: Array | None,
    *parameters: Array,
    dtype: DTypeLike,
) -> list[Array]:
    """Adds any `update` to x [..., T, C], normalises it, and mixes each token with the one before.

    The parameters are the norm's scale and bias, then the earlier token's share in each mix.
    Returns the token to carry, the mixes in `dtype`, and with `update` the sum.
    """
    scale, bias, *shares = (p.astype(x.dtype)[..., None, :] for p in parameters)
    sums = [] if update is None else [x := x + update.astype(x.dtype)]
    current = keep(mask, standardise(keep(mask, x), LAYER_NORM_EPSILON) * scale + bias)
    previous, carried = token_shift(current, carried, mask, reset)
    mixes = ((current + (previous - current) * share).astype(dtype) for share in shares)
    return [carried, *mixes, *sums]


def gates(*operands: Any) -> list[Array]:
    """WKV-7's log_decay, k, v, a and b, [..., T, H, N], and the score of its bonus, [..., T, H].

    Takes the projections r, k, v, decay and rate; v_first and blend, or None in the first block;
    a mask [..., T], or None; and the parameters w0, a0, v0, k_k, k_a and r_k, [..., H, N].
    """
    dtype, wide, mask = operands[0].dtype, state_dtype(operands[0].dtype), operands[7]
    r, k, v, decay, rate = (x.astype(wide) for x in operands[:5])
    w0, a0, v0, k_k, k_a, r_k = (p.astype(wide)[..., None, :, :] for p in operands[8:])
    log_decay = keep(mask, STRONGEST_LOG_DECAY * jax.nn.sigmoid(w0 + decay))
    rate = jax.nn.sigmoid(a0 + rate)
    if operands[5] is not None:
        v_first, blend = (x.astype(wide) for x in operands[5:7])
        v += (v_first - v) * jax.nn.sigmoid(v0 + blend)
    # Clamping the square, not the norm, keeps the gradient finite at 0.
    squared_norm = jnp.square(k * k_k).sum(-1, keepdims=True)
    direction = k * k_k * lax.rsqrt(jnp.maximum(squared_norm, SMALLEST_KEY_NORM**2))
    k *= 1 + (rate - 1) * k_a
    rounded = (x.astype(dtype) for x in (k, v, -direction, direction * rate))
    return [log_decay, *rounded, (r * k * r_k).sum(-1)]


def output(y: Array, v: Array, gate: Array, score: Array, scale: Array, bias: Array) -> list[Array]:
    """Normalises each head of WKV-7's y [..., T, H, N], adds the bonus and applies the gate."""
    v, gate, scale, bias = (x.astype(score.dtype) for x in (v, gate, scale, bias))
    normal = standardise(y, HEAD_NORM_EPSILON) * scale[..., None, :, :] + bias[..., None, :, :]
    return [((normal + score[..., None] * v) * gate).astype(y.dtype)]


def products(*operands: Array, activations: str) -> list[Array]:
    """Takes (x, matrix, x, matrix...), and a key of ACTIVATIONS for each product."""
    # By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
    precision = lax.Precision.HIGHEST if operands[0].dtype.itemsize > 2 else None
    return [
        ACTIVATIONS[activation](jnp.dot(x, matrix, precision=precision))
        for x, matrix, activation in zip(operands[::2], operands[1::2], activations, strict=True)
    ]
