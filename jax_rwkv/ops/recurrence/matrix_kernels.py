"""Operands and results that the handlers of the matrix-state recurrences have in common.

A handler reads an optional operand as absent when its last axis has size 0.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Axes, Kernel, Placement, custom_call, split_call
from jax_rwkv.ops.recurrence import flag_words
from jax_rwkv.ops.recurrence._tokens import Step, pooled

HEAD_SIZES = (32, 64, 128)  # Of the sequence kernels; smaller heads are padded with zeros.

Operand = tuple[str, Array]
Result = tuple[str, tuple[int, ...], DTypeLike]


def padded_size(size: int) -> int:
    return min(supported for supported in HEAD_SIZES if supported >= size)


def span_and_dtype(r: Array) -> tuple[int, DTypeLike]:
    """The tokens that a record of the forward kernel covers, and its dtype."""
    if r.dtype == jnp.float32:
        return 16, jnp.float32
    return 64 if padded_size(r.shape[-1]) == 64 else 32, jnp.bfloat16


def partials(time: int) -> int:
    """Blocks that split time each sum their own part, so that no atomics are needed."""
    return max(2, math.isqrt(time // 16))


def forward(target: str, operands: Sequence[Any], record_size: int, *, save: bool) -> list[Array]:
    """Takes (r, *other inputs, state, mask, reset); gives y, the state and, if `save`, records."""
    size = operands[0].shape[-1]
    *inputs, (_, state), _ = prepared = _prepare(*operands)
    r = inputs[0][1]
    time, heads, width = r.shape[-3:]
    span, dtype = span_and_dtype(r)
    y, final, records = custom_call(
        target,
        prepared,
        [
            ("THN", (time, heads, width), r.dtype),
            ("HNN", (heads, width, width), jnp.float32),
            ("HCX", (heads, -(-time // span), record_size if save else 0), dtype),
        ],
        aliases={len(inputs): 1} if state.shape[-1] and not save else None,
    )
    outputs = [y[..., :size], final[..., :size, :size]]
    return [*outputs, records] if save else outputs


def backward(
    target: str,
    operands: Sequence[Any],
    records: Array,
    cotangents: Sequence[Array | None],
    results: Sequence[Result],
) -> tuple[list[Array], list[Array]]:
    """Returns the handler's first `results`, unpadded, and the state's gradient if it has one."""
    size = operands[0].shape[-1]
    (_, r), *_, (_, state), _ = prepared = _prepare(*operands)
    heads, width = r.shape[-2:]
    dy, dfinal = cotangents
    *gradients, dstate, _ = custom_call(
        target,
        [
            *prepared,
            ("HCX", records),
            ("THN", jnp.zeros_like(r) if dy is None else _pad(dy, 1)),
            ("HNN", _optional_state(dfinal, r)),
        ],
        [
            *results,
            ("HNN", state.shape[-3:], jnp.float32),
            ("HX", (heads, width * width if r.dtype == jnp.float32 else 0), jnp.float32),  # Scratch
        ],
    )
    gradients = [x[..., :size] for x in gradients]
    return gradients, [dstate[..., :size, :size]] if state.shape[-1] else []


def gradient_of(x: Array) -> Result:
    """The backward handler's result for an input [..., T, H, N]."""
    return "THN", (*x.shape[-3:-1], padded_size(x.shape[-1])), x.dtype


def step_kernels(
    op: str,
    target: str,
    fallback: Step,
    inputs: int,
    through: Callable[..., list[Array]] = operator.call,
) -> tuple[Kernel, Kernel]:
    """The kernels of a step with that many inputs: on its own states, and on a pool.

    `through(handler, *operands, **static)` calls the handler. By keyword that takes its attributes,
    and `like`, the position of the input that y is like.
    """
    return Kernel(op, fallback=fallback, infer=partial(through, partial(_step, target))), Kernel(
        op,
        fallback=pooled(fallback),
        infer=partial(through, partial(_step_pooled, f"{target}_pooled")),
        shared=range(inputs + 3),
    )


def _prepare(*operands: Any) -> list[Operand]:
    *inputs, state, mask, reset = operands
    inputs = [_pad(x, 1) for x in inputs]
    r = inputs[0]
    return [
        *(("THN" if x.ndim == r.ndim else "HN", x) for x in inputs),
        ("HNN", _optional_state(state, r)),
        ("HC", flag_words.pack(mask, reset, r.shape[:-3], r.shape[-2])),
    ]


def _pad(x: Array, axes: int) -> Array:
    """Pads the last `axes` axes, which have the head size, to a size that the kernels take."""
    extra = padded_size(x.shape[-1]) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, extra)] * axes) if extra else x


def _optional_state(state: Array | None, r: Array) -> Array:
    if state is None:
        return Placement(jax.typeof(r), "THN").zeros("HNN", (*r.shape[-2:], 0), jnp.float32)
    return _pad(state, 2)


def _step(target: str, *operands: Any, like: int = 0, **attributes: Any) -> list[Array]:
    *inputs, state, reset = operands
    r = inputs[like]
    reset = flag_words.per_head(reset, r.shape[:-2], r.shape[-2])
    return custom_call(
        target,
        [*(("HN", x) for x in inputs), ("HNN", state), ("HX", reset)],
        [("HN", r.shape[-2:], r.dtype), ("HNN", state.shape[-3:], jnp.float32)],
        aliases={len(inputs): 1},
        **attributes,
    )


def _step_pooled(target: str, *operands: Any, like: int = 0, **attributes: Any) -> list[Array]:
    def step(*operands: Array) -> list[Array]:
        *inputs, pool, reset, slots = operands
        return custom_call(
            target,
            [*(("BHN", x) for x in inputs), ("PHNN", pool), ("B", reset), ("B", slots)],
            [("BHN", inputs[like].shape, inputs[like].dtype), ("PHNN", pool.shape, jnp.float32)],
            aliases={len(inputs): 1},
            **attributes,
        )

    *inputs, pool, reset, slots = operands
    axes = Axes((*["BHN"] * len(inputs), "PHNN", "B", "B"), ("BHN", "PHNN"), free="H")
    return split_call(step, [*inputs, pool, flag_words.per_row(reset), slots], axes)
