"""WKV-7 on the CUDA kernels: the operands that their handlers take."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array

from jax_rwkv._binding import Kernel
from jax_rwkv.ops.recurrence import matrix_kernels
from jax_rwkv.ops.wkv7 import reference, xla


def record_size(r: Array) -> int:
    """See launch.h."""
    size = matrix_kernels.padded_size(r.shape[-1])
    span, _ = matrix_kernels.span_and_dtype(r)
    return (size + span) * size


def forward(*operands: Any, save: bool = True) -> list[Array]:
    size = record_size(operands[0])
    return matrix_kernels.forward("jax_rwkv_wkv7_forward", operands, size, save=save)


def backward(
    operands: Sequence[Any], records: Array, cotangents: Sequence[Array | None]
) -> list[Array]:
    results = [matrix_kernels.gradient_of(x) for x in operands[:6]]
    gradients, dstate = matrix_kernels.backward(
        "jax_rwkv_wkv7_backward", operands, records, cotangents, results
    )
    return [*gradients, *dstate]


# Each takes the arguments of its fallback.
sequence = Kernel(
    "wkv7",
    fallback=xla.sequence,
    infer=partial(forward, save=False),
    forward=forward,
    backward=backward,
)
step, step_pooled = matrix_kernels.step_kernels(
    "wkv7_step", "jax_rwkv_wkv7_step", reference.step, inputs=6
)
