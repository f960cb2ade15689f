"""WKV-6 and WKV-5 on the CUDA kernels: the operands that their handlers take."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_rwkv._binding import Kernel
from jax_rwkv.ops.recurrence import matrix_kernels
from jax_rwkv.ops.wkv6 import reference, xla


def kernels(op: str) -> tuple[Kernel, Kernel, Kernel]:
    """For "wkv6" or "wkv5": the kernels of a sequence, of a step, and of a step in a pool."""
    forward = partial(_forward, f"jax_rwkv_{op}_forward")
    sequence = Kernel(
        op,
        fallback=xla.sequence,
        infer=partial(forward, save=False),
        forward=forward,
        backward=partial(_backward, f"jax_rwkv_{op}_backward"),
    )
    # For one token, a constant decay is no special case.
    steps = matrix_kernels.step_kernels(
        f"{op}_step", "jax_rwkv_wkv6_step", reference.step, inputs=5
    )
    return sequence, *steps


def _forward(target: str, *operands: Any, save: bool = True) -> list[Array]:
    return matrix_kernels.forward(
        target, operands, matrix_kernels.padded_size(operands[0].shape[-1]) ** 2, save=save
    )


def _backward(
    target: str, operands: Sequence[Any], records: Array, cotangents: Sequence[Array | None]
) -> list[Array]:
    r, w, k, v = operands[:4]
    time, heads, size = r.shape[-3:]
    constant_decay = w.ndim < r.ndim
    parts = matrix_kernels.partials(time)
    results = [
        matrix_kernels.gradient_of(r),
        ("THN", (time, heads, 0), w.dtype) if constant_decay else matrix_kernels.gradient_of(w),
        matrix_kernels.gradient_of(k),
        matrix_kernels.gradient_of(v),
        ("HPXN", (heads, parts, 2, matrix_kernels.padded_size(size)), jnp.float32),
    ]
    (dr, dw, dk, dv, sums), dstate = matrix_kernels.backward(
        target, operands, records, cotangents, results
    )
    if constant_decay:
        dw = sums[..., 1, :].sum(-2)
    return [dr, dw, dk, dv, sums[..., 0, :].sum(-2), *dstate]
