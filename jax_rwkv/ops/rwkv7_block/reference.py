"""The definitions. Any batch axes may lead; a parameter has them too, if only of size 1."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv._binding import matmul
from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.recurrence import keep
from jax_rwkv.ops.rwkv7_block.operands import (
    Gated,
    GateOperands,
    Mixed,
    MixOperands,
    OutputOperands,
)
from jax_rwkv.ops.rwkv7_block.stream import Stream

LAYER_NORM_EPSILON = 1e-5
HEAD_NORM_EPSILON = 64e-5
STRONGEST_LOG_DECAY = -math.exp(-0.5)
SMALLEST_KEY_NORM = 1e-12

Activation = Literal["none", "tanh", "sigmoid"]
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
}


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


def norm_and_mix(given: MixOperands, *, split_anew: bool, with_standard: bool) -> Mixed:
    """Normalises the stream, and mixes each token with the one before.

    `split_anew` moves the updates so far into the stream's coarse part.
    """
    stream, mask, dtype = Stream(given.rest, given.coarse), given.mask, given.rest.dtype
    x = stream.total()

    def per_token(parameter: Array) -> Array:
        return parameter.astype(x.dtype)[..., None, :]

    standard = standardise(keep(mask, x), LAYER_NORM_EPSILON)
    current = keep(mask, standard * per_token(given.scale) + per_token(given.bias))
    previous, carried = token_shift(current, given.carried, mask, given.reset)
    mixes = (current + (previous - current) * per_token(share) for share in given.shares)
    return Mixed(
        carried=carried,
        stream=Stream.of(x, dtype) if split_anew else stream.following(x),
        standard=standard.astype(dtype) if with_standard else None,
        mixes=tuple(mix.astype(dtype) for mix in mixes),
    )


def gates(given: GateOperands) -> Gated:
    """From a time mix's projections to WKV-7's inputs, and the score of its bonus."""
    dtype, wide = given.r.dtype, state_dtype(given.r.dtype)

    def per_token(parameter: Array) -> Array:
        return parameter.astype(wide)[..., None, :, :]

    def squashed(x: Array, offset: Array) -> Array:
        return jax.nn.sigmoid(per_token(offset) + x.astype(wide))

    r, k, v = (x.astype(wide) for x in (given.r, given.k, given.v))
    rate = squashed(given.rate, given.a0)
    if given.v_first is not None and given.blend is not None:
        v += (given.v_first.astype(wide) - v) * squashed(given.blend, given.v0)
    key = k * per_token(given.k_k)
    # Clamping the square, not the norm, keeps the gradient finite at 0.
    squared_norm = jnp.square(key).sum(-1, keepdims=True)
    direction = key * lax.rsqrt(jnp.maximum(squared_norm, SMALLEST_KEY_NORM**2))
    k *= 1 + (rate - 1) * per_token(given.k_a)
    return Gated(
        r=given.r,
        log_decay=keep(given.mask, STRONGEST_LOG_DECAY * squashed(given.decay, given.w0)),
        k=k.astype(dtype),
        v=v.astype(dtype),
        a=(-direction).astype(dtype),
        b=(direction * rate).astype(dtype),
        bonus_v=v.astype(dtype),
        score=(r * k * per_token(given.r_k)).sum(-1),
    )


def output(given: OutputOperands) -> Array:
    """Normalises each head of WKV-7's y, adds the bonus and applies the gate."""
    wide = given.score.dtype
    scale, bias = (x.astype(wide)[..., None, :, :] for x in (given.scale, given.bias))
    normal = standardise(given.y, HEAD_NORM_EPSILON) * scale + bias
    bonus = given.score[..., None] * given.v.astype(wide)
    return ((normal + bonus) * given.gate.astype(wide)).astype(given.y.dtype)


def products(*operands: Array, activations: Sequence[Activation]) -> list[Array]:
    """Takes (x, matrix, x, matrix...), and an activation for each product."""
    # By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
    precision = lax.Precision.HIGHEST if operands[0].dtype.itemsize > 2 else None
    return [
        ACTIVATIONS[activation](matmul(x, matrix, precision=precision))
        for x, matrix, activation in zip(operands[::2], operands[1::2], activations, strict=True)
    ]
