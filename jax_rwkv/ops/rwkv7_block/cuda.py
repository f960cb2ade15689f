"""The fused layer kernels: the operands that their handlers take.

A parameter has a copy for each row. A handler reads an empty operand as absent.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Kernel, Placement, custom_call
from jax_rwkv.ops.recurrence.matrix_kernels import Operand, Result
from jax_rwkv.ops.rwkv7_block import reference

MAX_NORM_CHANNELS = 4096
HEAD_SIZES = (4, 8, 16, 32, 64, 128)
VECTOR = 8  # Channels that a thread loads at once.
# Tokens to a block. The backward pass takes more, since each block writes its own sums.
FORWARD_STRETCH, BACKWARD_STRETCH = 16, 32


def _like(axes: str, x: Array, dtype: DTypeLike | None = None) -> Result:
    return axes, x.shape[x.ndim - len(axes) :], dtype or x.dtype


def _empty(axes: str, lead: Operand, dtype: DTypeLike) -> Operand:
    sizes = dict(zip(lead[0][::-1], lead[1].shape[::-1], strict=False)) | {"T": 0}
    placement = Placement(jax.typeof(lead[1]), lead[0])
    return axes, placement.zeros(axes, [sizes[axis] for axis in axes], dtype)


def _call(
    target: str,
    activations: Sequence[Operand],
    parameters: Sequence[Array],
    results: Sequence[Result],
    cotangents: Sequence[Operand] = (),
    **options: Any,
) -> list[Array]:
    """With `cotangents`, it is a backward pass; the parameters' gradients follow the results."""
    axes, lead = activations[0]
    channels, stretch = axes[1:], BACKWARD_STRETCH if cotangents else FORWARD_STRETCH
    stretches = -(-lead.shape[-len(axes)] // stretch)
    if cotangents or len({p.dtype for p in parameters}) > 1:
        given = [p.astype(jnp.float32) for p in parameters]
    else:
        given = list(parameters)
    if cotangents:
        shape = (stretches, len(parameters), *lead.shape[-len(channels) :])
        results = [*results, (f"SP{channels}", shape, jnp.float32)]
    outputs = custom_call(
        f"jax_rwkv_block_{target}_{'backward' if cotangents else 'forward'}",
        [*activations, *((channels, p) for p in given), *cotangents],
        results,
        same_in_each_row=range(len(activations), len(activations) + len(parameters)),
        stretches=np.int32(stretches),
        **options,
    )
    if cotangents:
        axis = -1 - len(channels)
        sums = jnp.unstack(outputs.pop().sum(axis - 1), axis=axis)
        outputs += [x.astype(p.dtype) for x, p in zip(sums, parameters, strict=True)]
    return outputs


def _or_zeros(
    cotangents: Sequence[Array | None], results: Sequence[Result], lead: Operand
) -> list[Operand]:
    placement = Placement(jax.typeof(lead[1]), lead[0])
    return [
        (result[0], placement.zeros(*result) if x is None else x)
        for x, result in zip(cotangents, results, strict=True)
    ]


def _mix_call(operands: Sequence[Any], dtype: DTypeLike) -> tuple[Any, list[Operand], list[Result]]:
    """The handler with its parameters bound, its other operands, and the forward results."""
    x, update, carried, mask, reset, *parameters = operands
    lead, mixes = ("TC", x), len(parameters) - 2
    activations = [
        lead,
        _empty("TC", lead, dtype) if update is None else ("TC", update),
        ("C", carried),
        *(_empty("T", lead, bool) if flags is None else ("T", flags) for flags in (mask, reset)),
    ]
    results = [
        _like("C", carried),
        *[_like("TC", x, dtype)] * mixes,
        _like("TC", activations[1][1], x.dtype),
    ]
    eps = np.float32(reference.LAYER_NORM_EPSILON)
    call = partial(_call, "mix", activations, parameters, mixes=np.int32(mixes), eps=eps)
    return call, activations, results


def _mix(*operands: Any, dtype: DTypeLike, save: bool = True) -> list[Array]:
    call, _, results = _mix_call(operands, dtype)
    time = operands[0].shape[-2]
    # With a single block to a row, the carried token can be replaced in place.
    aliases = {2: 0} if time <= FORWARD_STRETCH and not save else None
    *outputs, total, moments = call(
        [*results, ("TX", (time, 2 * save), "float32")], aliases=aliases
    )
    return [*outputs, *[total] * (operands[1] is not None), *[moments] * save]


def _mix_backward(
    operands: Sequence[Any], moments: Array, cotangents: Sequence[Array | None], dtype: DTypeLike
) -> list[Array]:
    call, activations, results = _mix_call(operands, dtype)
    has_update = operands[1] is not None
    given = _or_zeros([*cotangents, *[None] * (not has_update)], results, activations[0])
    dx, dupdate, *rest = call([_like(*x) for x in activations[:3]], [*given, ("TX", moments)])
    return [dx, *[dupdate] * has_update, *rest]


def _gates_call(operands: Sequence[Any]) -> tuple[Any, list[Operand], list[Result]]:
    r, mask = operands[0], operands[7]
    lead = ("THN", r)
    activations = [_empty("THN", lead, r.dtype) if x is None else ("THN", x) for x in operands[:7]]
    if mask is None:
        flags = _empty("TH", lead, bool)
    else:  # Every operand needs the head axis, or XLA would gather them all.
        zeros = Placement(jax.typeof(r), "THN").zeros("TH", r.shape[-3:-1], bool)
        flags = ("TH", zeros | mask[..., None])
    results = [_like(*lead, "float32"), *[_like(*lead)] * 4, ("TH", r.shape[-3:-1], "float32")]
    return partial(_call, "gates", [*activations, flags], operands[8:]), activations, results


def _gates(*operands: Any) -> list[Array]:
    call, _, results = _gates_call(operands)
    outputs: list[Array] = call(results)
    return outputs


def _gates_backward(
    operands: Sequence[Any], _: Array, cotangents: Sequence[Array | None]
) -> list[Array]:
    call, activations, results = _gates_call(operands)
    given = _or_zeros(cotangents, results, activations[0])
    gradients: list[Array] = call([_like(*x) for x in activations], given)
    return gradients if operands[5] is not None else [*gradients[:5], *gradients[7:]]


def _output(*operands: Array, cotangent: Array | None = None) -> list[Array]:
    activations = list(zip(("THN", "THN", "THN", "TH"), operands[:4], strict=True))
    results = [_like(*x) for x in (activations[:1] if cotangent is None else activations)]
    cotangents = [] if cotangent is None else [("THN", cotangent)]
    eps = np.float32(reference.HEAD_NORM_EPSILON)
    return _call("output", activations, operands[4:], results, cotangents, eps=eps)


def _products(*operands: Array, activations: str) -> list[Array]:
    return custom_call(
        "jax_rwkv_block_products",
        [("IO" if index % 2 else "I", x) for index, x in enumerate(operands)],
        [_like("O", matrix) for matrix in operands[1::2]],
        activations=activations,
    )


# Each takes the arguments of its fallback.
norm_and_mix = Kernel(
    "norm_and_mix",
    fallback=reference.norm_and_mix,
    infer=partial(_mix, save=False),
    forward=_mix,
    backward=_mix_backward,
)
gates = Kernel("wkv7_gates", fallback=reference.gates, infer=_gates, backward=_gates_backward)
output = Kernel(
    "wkv7_output",
    fallback=reference.output,
    infer=_output,
    backward=lambda operands, _, cotangents: _output(*operands, cotangent=cotangents[0]),
)
products = Kernel(
    "thin_products", fallback=reference.products, infer=_products, shared=(1, 3, 5, 7)
)
