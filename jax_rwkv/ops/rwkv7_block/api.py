"""Chooses between a fused kernel and its definition, which `reference.py` describes.

Activations lead with B and T, and parameters have neither. The layers have checked them all. At
sizes that a kernel does not take, XLA fuses the definition, whatever `implementation` says.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Kernel, common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.rwkv7_block import cuda, reference

MOST_THIN_ROWS = 8  # Each row reads the matrices again.


def norm_and_mix(
    x: Array,
    update: Array | None,
    carried: Array,
    mask: Array | None,
    reset: Array | None,
    parameters: Sequence[Array],
    *,
    dtype: DTypeLike,
    implementation: Implementation | None,
) -> list[Array]:
    width = x.shape[-1]
    fits = width % cuda.VECTOR == 0 and width <= cuda.MAX_NORM_CHANNELS
    operands = [("BTC", x), ("BTC", update), ("BC", carried), ("BT", mask), ("BT", reset)]
    kernel = _choose(cuda.norm_and_mix, x, fits, implementation)
    return _run(kernel, reference.norm_and_mix, operands, parameters, dtype=np.dtype(dtype))


def gates(
    projections: Sequence[Any],
    mask: Array | None,
    parameters: Sequence[Array],
    *,
    implementation: Implementation | None,
) -> list[Array]:
    r = projections[0]
    kernel = _choose(cuda.gates, r, r.shape[-1] in cuda.HEAD_SIZES, implementation)
    operands = [*(("BTHN", x) for x in projections), ("BT", mask)]
    return _run(kernel, reference.gates, operands, parameters)


def output(
    y: Array,
    v: Array,
    gate: Array,
    score: Array,
    parameters: Sequence[Array],
    *,
    implementation: Implementation | None,
) -> Array:
    kernel = _choose(cuda.output, y, y.shape[-1] in cuda.HEAD_SIZES, implementation)
    operands = [("BTHN", y), ("BTHN", v), ("BTHN", gate), ("BTH", score)]
    return _run(kernel, reference.output, operands, parameters)[0]


def products(
    inputs: Sequence[Array],
    matrices: Sequence[Array],
    activations: str,
    *,
    implementation: Implementation | None,
) -> list[Array]:
    batch, time, _ = inputs[0].shape
    fits = time == 1 and batch in range(MOST_THIN_ROWS + 1)
    fits &= all(matrix.shape[1] % cuda.VECTOR == 0 for matrix in matrices)
    operands = [x for pair in zip(inputs, matrices, strict=True) for x in pair]
    fits &= all(jax.typeof(x).sharding.mesh.size <= 1 for x in operands)  # It is never split.
    run = _choose(cuda.products, inputs[0], fits, implementation) or reference.products
    return run(*operands, activations=activations)


Function = Callable[..., list[Array]]


def _choose(
    kernel: Kernel, lead: Array, fits: bool, implementation: Implementation | None
) -> Function | None:
    spec = tuple(jax.typeof(lead).sharding.spec)
    fits &= all(isinstance(size, int) and size > 0 for size in lead.shape)
    if not fits or spec[1] or spec[-1] or dispatch.dtype_limit(lead.dtype):
        return None
    plan = dispatch.plan("RWKV-7", implementation, None)
    return partial(kernel, required=plan.required) if plan.implementation == "cuda" else None


def _run(
    kernel: Function | None,
    definition: Function,
    operands: Sequence[tuple[str, Any]],
    parameters: Sequence[Array],
    **static: Any,
) -> list[Array]:
    arrays, parameters = [x for _, x in operands], [p[None] for p in parameters]
    if kernel is None:
        return definition(*arrays, *parameters, **static)
    axes, lead = operands[0]
    placement = common_placement("RWKV-7", axes, [*arrays, *parameters])
    per_row = axes.replace("T", ""), (lead.shape[0], *lead.shape[2:])
    return kernel(
        *(placement.put_optional(x, axes) for axes, x in operands),
        *(placement.broadcast(p, *per_row) for p in parameters),
        **static,
    )
