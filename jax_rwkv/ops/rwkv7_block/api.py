"""Chooses between a fused kernel and its definition, which `reference.py` describes.

The layers have checked the operands. Where a kernel does not take them, XLA fuses the definition:
that warns once on a GPU, even with implementation="cuda", whose demand is on the WKV op.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array

from jax_rwkv._binding import common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.rwkv7_block import cuda, factored_output, reference
from jax_rwkv.ops.rwkv7_block.operands import (
    Gated,
    GateOperands,
    Mixed,
    MixOperands,
    OutputOperands,
    axes_of,
)

MOST_THIN_ROWS = 8  # Each row reads the matrices again.

Results = TypeVar("Results")


def norm_and_mix(
    given: MixOperands,
    *,
    split_anew: bool,
    with_standard: bool = False,
    implementation: Implementation | None,
) -> Mixed:
    limit = cuda.width_limit(given.rest.shape[-1])
    static = {"split_anew": split_anew, "with_standard": with_standard}
    return _run(cuda.norm_and_mix, reference.norm_and_mix, given, limit, implementation, **static)


def gates(given: GateOperands, *, implementation: Implementation | None) -> Gated:
    limit = cuda.head_limit(given.r.shape[-1])
    return _run(cuda.gates, reference.gates, given, limit, implementation)


def output(
    given: OutputOperands,
    *,
    gate_factors: tuple[Array, Array] | None = None,
    implementation: Implementation | None,
) -> Array:
    """`gate_factors` [B, T, R] and [R, H N], whose product the gate is, may save reading it."""
    kernel, limit = cuda.output, cuda.head_limit(given.y.shape[-1])
    if gate_factors and factored_output.takes(given, *gate_factors):
        kernel = partial(factored_output.run, *gate_factors)
    return _run(kernel, reference.output, given, limit, implementation)


def products(
    inputs: Sequence[Array],
    matrices: Sequence[Array],
    activations: Sequence[reference.Activation],
    *,
    implementation: Implementation | None,
) -> list[Array]:
    """Several products in one launch, if they are thin. XLA's own are as good otherwise."""
    batch, time, channels = inputs[0].shape
    fits = time == 1 and batch in range(1, MOST_THIN_ROWS + 1) and channels > 0
    fits &= all(matrix.shape[1] % cuda.VECTOR == 0 for matrix in matrices)
    operands = [x for pair in zip(inputs, matrices, strict=True) for x in pair]
    fits &= all(jax.typeof(x).sharding.mesh.size <= 1 for x in operands)  # It is never split.
    if fits and not dispatch.dtype_limit(inputs[0].dtype):
        plan = dispatch.plan("RWKV-7", implementation, None)
        if plan.implementation == "cuda":
            return cuda.products(*operands, required=plan.required, activations=tuple(activations))
    return reference.products(*operands, activations=activations)


def _run(
    kernel: Callable[..., Any],
    definition: Callable[..., Results],
    given: Any,
    limit: str | None,
    implementation: Implementation | None,
    **static: Any,
) -> Results:
    op, lead, axes = f"RWKV-7's {definition.__name__}", given[0], axes_of(given)
    lead_axes = next(iter(axes.values()))
    given = _map(lambda x, axes: x if "B" in axes else x[None], given)
    if 0 in lead.shape:
        return definition(given, **static)
    limit = limit or dispatch.dtype_limit(lead.dtype) or _sharding_limit(lead, lead_axes)
    if not all(isinstance(size, int) for size in lead.shape):
        limit = limit or "the CUDA kernel takes no symbolic sizes"
    plan = dispatch.plan(op, None if limit and implementation == "cuda" else implementation, limit)
    if plan.implementation != "cuda":
        if limit:  # The WKV op reports what stops every kernel.
            given = given._replace(**{given._fields[0]: dispatch.warn_on_gpu(op, plan, lead)})
        return definition(given, **static)

    placement = common_placement(op, lead_axes, jax.tree.leaves(given))
    per_row = lead_axes.replace("T", ""), (lead.shape[0], *lead.shape[2:])

    def place(x: Array, axes: str) -> Array:
        return placement.put(x, axes) if "B" in axes else placement.broadcast(x, *per_row)

    results: Results = kernel(_map(place, given), required=plan.required, **static)
    return results


def _map(function: Callable[..., Array], given: Any) -> Any:
    """`function` of each array and its axes."""
    fields = zip(given, axes_of(given).values(), strict=True)
    return given._make(jax.tree.map(partial(function, axes=axes), x) for x, axes in fields)


def _sharding_limit(lead: Array, axes: str) -> str | None:
    for axis, mesh_axis in zip(axes, jax.typeof(lead).sharding.spec, strict=True):
        if mesh_axis and axis not in "BH":
            return f"the CUDA kernel splits only rows and heads; got {axis} on {mesh_axis!r}"
    return None
