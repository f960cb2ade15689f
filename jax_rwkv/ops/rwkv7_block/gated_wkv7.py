"""`gates` and WKV-7 as one kernel, so that the decay and the keys never reach global memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_rwkv._binding import Kernel, Placement, common_placement, custom_call, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.recurrence import flag_words, keep, matrix_kernels
from jax_rwkv.ops.rwkv7_block import reference
from jax_rwkv.ops.rwkv7_block.operands import GateOperands
from jax_rwkv.ops.wkv7 import cuda, xla

HEAD_SIZE = 64
OP = "wkv7"  # For messages: what stops this kernel stops that op.
PROJECTIONS, PARAMETERS = GateOperands._fields[:7], GateOperands._fields[8:]


class Attended(NamedTuple):
    """On padding, the first three are 0.

    `v_first`, or the first block's `v`, passes through. So the backward kernel adds up the blocks'
    gradients of it.
    """

    y: Array
    bonus_v: Array
    score: Array
    v_first: Array
    state: Array


def fuses_gates(r: Array, implementation: Implementation | None) -> bool:
    """Whether `gated_wkv7` takes such heads [B, T, H, N]. Others go through `gates` and WKV-7."""
    _, time, _, size = r.shape
    _, on_time, _, on_size = jax.typeof(r).sharding.spec
    if on_time or on_size or not all(isinstance(n, int) and n for n in r.shape):
        return False
    fits = time > 1 and size == HEAD_SIZE and r.dtype == jnp.bfloat16
    return fits and dispatch.plan(OP, implementation, None).implementation == "cuda"


def gated_wkv7(
    given: GateOperands, state: Array, reset: Array | None, *, implementation: Implementation | None
) -> Attended:
    """For a call that `fuses_gates`. The layers have checked it, and padding has no `reset`."""
    placement = common_placement(OP, "BTHN", jax.tree.leaves((given, state, reset)))
    batch, _, heads, size = given.r.shape
    parameters = jnp.stack(
        [placement.put(getattr(given, name).astype(jnp.float32), "HN") for name in PARAMETERS], -2
    )
    results = _kernel(
        *(placement.put_optional(getattr(given, name), "BTHN") for name in PROJECTIONS),
        placement.broadcast(parameters[None], "BHPN", (batch, *parameters.shape)),
        placement.broadcast(state, "BHNN", (batch, heads, size, size)),
        *(placement.put_optional(flags, "BT") for flags in (given.mask, reset)),
        required=implementation == "cuda",
    )
    return Attended(*results)


def _first_values(operands: Sequence[Any]) -> Array:
    _, _, v, _, _, v_first, *_ = operands
    first: Array = v if v_first is None else v_first
    return first


def _definition(*operands: Any) -> Attended:
    *projections, parameters, state, mask, reset = operands
    projections = [None if x is None else keep(mask, x) for x in projections]
    x = reference.gates(GateOperands._make([*projections, mask, *jnp.unstack(parameters, axis=-2)]))
    y, state = xla.sequence(x.r, x.log_decay, x.k, x.v, x.a, x.b, state, mask, reset)
    return Attended(y, x.bonus_v, x.score, _first_values(operands), state)


def _or_absent(x: Array | None, r: Array) -> tuple[str, Array]:
    empty = (*r.shape[-3:-1], 0)
    return "THN", Placement(jax.typeof(r), "THN").zeros("THN", empty, r.dtype) if x is None else x


def _handler_operands(*operands: Any) -> list[tuple[str, Array]]:
    r, k, v, decay, rate, v_first, blend, parameters, state, mask, reset = operands
    return [
        *(_or_absent(x, r) for x in (r, decay, k, v, rate, v_first, blend)),
        ("HPN", parameters),
        ("HNN", state),
        ("HC", flag_words.pack(mask, reset, r.shape[:-3], r.shape[-2])),
    ]


def _forward(*operands: Any, save: bool = True) -> list[Array]:
    """With `save`, the residuals are the records and the blended values."""
    r = operands[0]
    time, heads, size = r.shape[-3:]
    span, dtype = matrix_kernels.span_and_dtype(r)
    y, state, records, bonus_v, score = custom_call(
        "jax_rwkv_gated_wkv7_forward",
        _handler_operands(*operands),
        [
            ("THN", (time, heads, size), r.dtype),
            ("HNN", (heads, size, size), jnp.float32),
            ("HCX", (heads, -(-time // span), cuda.record_size(r) if save else 0), dtype),
            ("THN", (time, heads, size), r.dtype),
            ("TH", (time, heads), jnp.float32),
        ],
    )
    outputs = Attended(y, bonus_v, score, _first_values(operands), state)
    return [*outputs, records, bonus_v] if save else [*outputs]


def _backward(
    operands: Sequence[Any], records: Array, bonus_v: Array, cotangents: Sequence[Any]
) -> list[Array]:
    r, k, _, decay, rate, v_first, blend, parameters, *rest = operands
    time, heads, size = shape = r.shape[-3:]
    d, placement = Attended(*cotangents), Placement(jax.typeof(r), "THN")
    blended = (time, heads, 0) if v_first is None else shape

    def or_zeros(axes: str, x: Array | None, *like: Any) -> tuple[str, Array]:
        return axes, placement.zeros(axes, *like) if x is None else x

    dr, d_decay, dk, dv, d_rate, d_v_first, d_blend, sums, d_state = custom_call(
        "jax_rwkv_gated_wkv7_backward",
        [
            *_handler_operands(r, k, bonus_v, decay, rate, v_first, blend, parameters, *rest),
            ("HCX", records),
            or_zeros("THN", d.y, shape, r.dtype),
            or_zeros("THN", d.bonus_v, shape, r.dtype),
            or_zeros("TH", d.score, (time, heads), jnp.float32),
            _or_absent(d.v_first, r),
            or_zeros("HNN", d.state, (heads, size, 0), jnp.float32),
        ],
        [
            *[("THN", shape, r.dtype)] * 5,
            *[("THN", blended, r.dtype)] * 2,
            ("HSPN", (heads, matrix_kernels.partials(time), *parameters.shape[-2:]), jnp.float32),
            ("HNN", (heads, size, size), jnp.float32),
        ],
    )
    of_blend = [] if v_first is None else [d_v_first, d_blend]
    return [dr, dk, dv, d_decay, d_rate, *of_blend, sums.sum(-3), d_state]


_kernel = Kernel(
    OP,
    fallback=_definition,
    infer=partial(_forward, save=False),
    forward=_forward,
    backward=_backward,
    residuals=2,
)
