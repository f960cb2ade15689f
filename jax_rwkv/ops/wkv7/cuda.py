"""WKV-7 on the CUDA kernels: the operands that their handlers take.

A handler reads an optional operand as absent when its last axis has size 0.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv.ops import _flags
from jax_rwkv.ops._custom_call import custom_call
from jax_rwkv.ops._primitive import Kernel
from jax_rwkv.ops._sharding import Placement
from jax_rwkv.ops.wkv7 import reference, xla

HEAD_SIZES = (64, 128)  # Of the sequence kernels; smaller heads are padded with zeros.

_Result = tuple[str, tuple[int, ...], DTypeLike]


def _records(r: Array) -> _Result:
    """What the forward kernel saves of each span; see launch.h. `r` is already padded."""
    time, heads, size = r.shape[-3:]
    span, dtype = (16, jnp.float32) if r.dtype == jnp.float32 else (4096 // size, jnp.bfloat16)
    return "HCX", (heads, -(-time // span), (size + span) * size), dtype


def _backward_scratch(r: Array) -> _Result:
    heads, size = r.shape[-2:]
    return "HX", (heads, size * size if r.dtype == jnp.float32 else 0), jnp.float32


def _forward(*operands: Any, save: bool = True) -> list[Array]:
    inputs, state, flags = _prepare(*operands)
    r, size = inputs[0], operands[0].shape[-1]
    axes, shape, dtype = _records(r)
    y, final, records = custom_call(
        "jax_rwkv_wkv7_forward",
        [*(("THN", x) for x in inputs), ("HNN", state), ("HC", flags)],
        [
            ("THN", r.shape[-3:], r.dtype),
            ("HNN", (*r.shape[-2:], r.shape[-1]), jnp.float32),
            (axes, shape if save else (*shape[:-1], 0), dtype),
        ],
        aliases={6: 1} if state.shape[-1] and not save else None,
    )
    outputs = [y[..., :size], final[..., :size, :size]]
    return [*outputs, records] if save else outputs


def _infer(*operands: Any) -> list[Array]:
    return _forward(*operands, save=False)


def _backward(
    operands: Sequence[Any], records: Array, cotangents: Sequence[Array | None]
) -> list[Array]:
    inputs, state, flags = _prepare(*operands)
    r, size = inputs[0], operands[0].shape[-1]
    dy, dfinal = cotangents
    *gradients, dstate, _ = custom_call(
        "jax_rwkv_wkv7_backward",
        [
            *(("THN", x) for x in inputs),
            ("HNN", state),
            ("HC", flags),
            (_records(r)[0], records),
            ("THN", jnp.zeros_like(r) if dy is None else _pad(dy, 1)),
            ("HNN", _optional_state(dfinal, r)),
        ],
        [
            *(("THN", x.shape[-3:], x.dtype) for x in inputs),
            ("HNN", state.shape[-3:], jnp.float32),
            _backward_scratch(r),
        ],
    )
    gradients = [x[..., :size] for x in gradients]
    return [*gradients, dstate[..., :size, :size]] if state.shape[-1] else gradients


def _prepare(*operands: Any) -> tuple[list[Array], Array, Array]:
    *inputs, state, mask, reset = operands
    inputs = [_pad(x, 1) for x in inputs]
    r = inputs[0]
    return inputs, _optional_state(state, r), _flags.pack(mask, reset, r.shape[:-3], r.shape[-2])


def _pad(x: Array, axes: int) -> Array:
    """Pads the last `axes` axes, which have the head size, to a size that the kernels take."""
    extra = min(size for size in HEAD_SIZES if size >= x.shape[-1]) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, extra)] * axes) if extra else x


def _optional_state(state: Array | None, r: Array) -> Array:
    if state is None:
        return Placement(jax.typeof(r), "THN").zeros("HNN", (*r.shape[-2:], 0), jnp.float32)
    return _pad(state, 2)


def _step(*operands: Any) -> list[Array]:
    *inputs, state, reset = operands
    r = inputs[0]
    if reset is None:
        reset = jnp.zeros((*r.shape[:-1], 0), jnp.uint8)
    else:
        reset = jnp.broadcast_to(reset.astype(jnp.uint8)[..., None, None], (*r.shape[:-1], 1))
    return custom_call(
        "jax_rwkv_wkv7_step",
        [*(("HN", x) for x in inputs), ("HNN", state), ("HX", reset)],
        [("HN", r.shape[-2:], r.dtype), ("HNN", state.shape[-3:], jnp.float32)],
        aliases={6: 1},
    )


def _step_pooled(*operands: Any) -> list[Array]:
    *inputs, pool, reset, slots = operands
    r = inputs[0]
    reset = jnp.zeros(0, jnp.uint8) if reset is None else reset.astype(jnp.uint8)
    return custom_call(
        "jax_rwkv_wkv7_step_pooled",
        [*(("BHN", x) for x in inputs), ("PHNN", pool), ("B", reset), ("B", slots)],
        [("BHN", r.shape, r.dtype), ("PHNN", pool.shape, jnp.float32)],
        aliases={6: 1},
    )


# Each takes the arguments of its fallback.
sequence = Kernel("wkv7", fallback=xla.sequence, infer=_infer, forward=_forward, backward=_backward)
step = Kernel("wkv7_step", fallback=reference.step, infer=_step)
step_pooled = Kernel(
    "wkv7_step", fallback=reference.step_pooled, infer=_step_pooled, shared=range(9)
)
