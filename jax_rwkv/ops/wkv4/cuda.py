"""WKV-4 on the CUDA kernels: the operands that their handlers take.

Channels are independent, so they take the place of heads, H, and the call is split over them. A
handler reads an optional operand as absent when it has no elements.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_rwkv._binding import Axes, Kernel, Placement, custom_call, split_call
from jax_rwkv.ops.recurrence import flag_words, pooled
from jax_rwkv.ops.wkv4 import reference, xla

TOKENS_PER_RECORD = 16


def _forward(*operands: Any, save: bool = True) -> list[Array]:
    _, k, _, _, state, _, _ = operands
    time, channels = k.shape[-2:]
    records = -(-time // TOKENS_PER_RECORD) + 1 if save else 0
    outputs = custom_call(
        "jax_rwkv_wkv4_forward",
        _prepare(*operands),
        [
            ("TH", (time, channels), k.dtype),
            ("XH", (3, channels), jnp.float32),
            ("XH", (3 * records, channels), jnp.float32),
        ],
        aliases={4: 1} if state is not None and not save else None,
    )
    return outputs if save else outputs[:2]


def _backward(
    operands: Sequence[Any], records: Array, cotangents: Sequence[Array | None]
) -> list[Array]:
    _, k, _, _, state, _, _ = operands
    channels = k.shape[-1]
    dy, dfinal = cotangents
    per_row, per_token = ("H", (channels,), jnp.float32), ("TH", k.shape[-2:], k.dtype)
    dstate = ("XH", (0 if state is None else 3, channels), jnp.float32)
    gradients = custom_call(
        "jax_rwkv_wkv4_backward",
        [
            *_prepare(*operands),
            ("XH", records),
            ("TH", jnp.zeros_like(k) if dy is None else dy),
            ("XH", _optional_state(dfinal, k)),
        ],
        [per_row, per_token, per_token, per_row, dstate],
    )
    return gradients[:4] if state is None else gradients


def _prepare(*operands: Any) -> list[tuple[str, Array]]:
    w, k, v, u, state, mask, reset = operands
    flags = flag_words.pack(mask, reset, k.shape[:-2], k.shape[-1]).mT
    state = _optional_state(state, k)
    return [*_inputs("", "TH", w, k, v, u), ("XH", state), ("XH", flags)]


def _inputs(rows: str, axes: str, *inputs: Array) -> list[tuple[str, Array]]:
    w, k, v, u = inputs
    # XLA may gather all operands if some have batch axes alone, so w and u get another.
    return [(f"{rows}HX", w[..., None]), (axes, k), (axes, v), (f"{rows}HX", u[..., None])]


def _optional_state(state: Array | None, k: Array) -> Array:
    if state is None:
        return Placement(jax.typeof(k), "TH").zeros("XH", (0, k.shape[-1]), jnp.float32)
    return state


def _step(*operands: Any) -> list[Array]:
    *inputs, state, reset = operands
    k = inputs[1]
    reset = flag_words.per_head(reset, k.shape[:-1], k.shape[-1]).mT
    return custom_call(
        "jax_rwkv_wkv4_step",
        [*_inputs("", "H", *inputs), ("XH", state), ("XH", reset)],
        [("H", k.shape[-1:], k.dtype), ("XH", state.shape[-2:], jnp.float32)],
        aliases={4: 1},
    )


def _step_pooled(*operands: Any) -> list[Array]:
    *inputs, pool, reset, slots = operands
    axes = Axes((*["BH"] * 4, "PXH", "B", "B"), ("BH", "PXH"), free="H")
    return split_call(_step_in_local_pool, [*inputs, pool, flag_words.per_row(reset), slots], axes)


def _step_in_local_pool(*operands: Array) -> list[Array]:
    *inputs, pool, reset, slots = operands
    k = inputs[1]
    return custom_call(
        "jax_rwkv_wkv4_step_pooled",
        [*_inputs("B", "BH", *inputs), ("PXH", pool), ("B", reset), ("B", slots)],
        [("BH", k.shape, k.dtype), ("PXH", pool.shape, jnp.float32)],
        aliases={4: 1},
    )


# Each takes the arguments of its fallback.
sequence = Kernel(
    "wkv4",
    fallback=xla.sequence,
    infer=partial(_forward, save=False),
    forward=_forward,
    backward=_backward,
)
step = Kernel("wkv4_step", fallback=reference.step, infer=_step)
step_pooled = Kernel(
    "wkv4_step", fallback=pooled(reference.step), infer=_step_pooled, shared=range(7)
)
