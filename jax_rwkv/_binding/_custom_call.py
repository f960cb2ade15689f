"""A call to an FFI handler that XLA can split over batch axes and heads.

`jax.ffi.ffi_call` would gather sharded operands. XLA's batch partitioner does not, but it takes
only leading axes for batch axes. So an array [..., T, H, N] is shown to XLA as [..., H, T, N],
with the layout that leaves its memory as it was; on a GPU the transposes cost nothing.

The call has no derivative or vmap rule of its own: it belongs in the functions of a `Kernel`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jax_rwkv._binding._placement import Placement


def custom_call(
    target: str,
    operands: Sequence[tuple[str, Array]],
    results: Sequence[tuple[str, Sequence[int], DTypeLike]],
    aliases: Mapping[int, int] | None = None,
    same_in_each_row: Sequence[int] = (),
    **attributes: Any,
) -> list[Array]:
    """Calls the handler `target`.

    Args:
        operands: pairs of trailing axes, such as "THN", and array. The axes in front of those are
            batch axes, and so is H. The call is split across devices if all arrays share them.
        results: the trailing axes, their sizes and the dtype of each result.
        aliases: operands, by index, whose memory a result may reuse. XLA drops these when it splits
            the call, so a handler must also work without them.
        same_in_each_row: operands, by index, that are broadcast along their last batch axis but H.
            On one device the handler gets only the first row, so XLA makes no copies.
        attributes: static values for the handler, as hashable NumPy scalars or strings.
    """
    axes, arrays = zip(*operands, strict=True)
    outputs: list[Array] = _call_p.bind(
        *arrays,
        target=target,
        operand_axes=axes,
        results=tuple((names, tuple(shape), dtype) for names, shape, dtype in results),
        aliases=tuple((aliases or {}).items()),
        same_in_each_row=tuple(same_in_each_row),
        attributes=tuple(attributes.items()),
    )
    return outputs


def _result_avals(*avals: Any, operand_axes: Sequence[str], results: Any, **_: Any) -> list[Any]:
    placement = Placement(avals[0], operand_axes[0])
    return [placement.aval(*result) for result in results]


def _lower(
    ctx: Any,
    *values: Any,
    target: str,
    operand_axes: Sequence[str],
    results: Any,
    aliases: Any,
    same_in_each_row: Sequence[int],
    attributes: Any,
) -> list[Any]:
    all_axes = [*operand_axes, *(axes for axes, _, _ in results)]
    avals = [*ctx.avals_in, *ctx.avals_out]
    batch_ranks = {
        aval.ndim - len(axes) + ("H" in axes) for axes, aval in zip(all_axes, avals, strict=True)
    }
    # Shardy's rule spells out sizes, which a shape-polymorphic export does not have.
    sized = all(isinstance(size, int) for aval in avals for size in aval.shape)
    batch_rank = batch_ranks.pop() if len(batch_ranks) == 1 and sized else 0

    is_split = batch_rank > 0
    if same_in_each_row and getattr(ctx.module_context.axis_context, "num_devices", 0) == 1:
        is_split, operands = False, list(values)
        for i in same_in_each_row:
            shape = list(avals[i].shape)
            shape[-1 - len(all_axes[i])] = 1
            operands[i] = stablehlo.slice(values[i], [0] * len(shape), shape, [1] * len(shape))
            avals[i] = jax.core.ShapedArray(shape, avals[i].dtype)
        values = tuple(operands)

    orders = [
        _heads_first(axes, aval.ndim) if batch_rank else list(range(aval.ndim))
        for axes, aval in zip(all_axes, avals, strict=True)
    ]
    shown = [
        jax.core.ShapedArray([aval.shape[axis] for axis in order], aval.dtype)
        for order, aval in zip(orders, avals, strict=True)
    ]
    layouts = [_inverse(order)[::-1] for order in orders]  # Minor to major.
    count = len(values)
    partitioning = {}
    if is_split:
        _make_partitionable(target)
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)}),
            "sdy.sharding_rule": _sharding_rule(batch_rank, shown[:count], shown[count:]),
        }
    outputs = jax.ffi.ffi_lowering(
        target,
        operand_layouts=layouts[:count],
        result_layouts=layouts[count:],
        operand_output_aliases=dict(aliases),
        extra_attributes=partitioning,
    )(
        ctx.replace(avals_in=shown[:count], avals_out=shown[count:]),
        *map(_transpose, values, orders),
        **dict(attributes),
    )
    return [
        lower_with_sharding_in_types(ctx, _transpose(output, _inverse(order)), aval)
        for output, order, aval in zip(outputs, orders[count:], ctx.avals_out, strict=True)
    ]


def _heads_first(axes: str, rank: int) -> list[int]:
    order = list(range(rank))
    if "H" in axes:
        first = rank - len(axes)
        order.insert(first, order.pop(first + axes.index("H")))
    return order


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _transpose(value: Any, order: list[int]) -> Any:
    if order == sorted(order):
        return value
    return stablehlo.transpose(value, mlir.dense_int_array(order))


def _sharding_rule(batch_rank: int, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """A factor for each batch axis, shared by all arrays; any other axis gets a replicated one."""
    sizes = list(operands[0].shape[:batch_rank])

    def names(factors: Sequence[int]) -> list[str]:  # Shardy counts i, j ... z, z_1, z_2 ...
        return [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in factors]

    def describe(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch_rank)
        sizes.extend(aval.shape[batch_rank:])
        return f"[{', '.join(names([*range(batch_rank), *own]))}]"

    mapping = "->".join(f"({', '.join(map(describe, side))})" for side in (operands, results))
    factors = names(range(len(sizes)))
    declared = ", ".join(f"{name}={size}" for name, size in zip(factors, sizes, strict=True))
    replicated = ", ".join(factors[batch_rank:])
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{declared}}} need_replication={{{replicated}}}, custom>"
    )


_make_partitionable = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)

_call_p = Primitive("jax_rwkv_custom_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_avals)
mlir.register_lowering(_call_p, _lower)
