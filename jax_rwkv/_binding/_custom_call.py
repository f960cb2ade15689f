"""A call to an FFI handler that XLA can split over batch axes and heads.

`jax.ffi.ffi_call` would gather sharded operands. XLA's batch partitioner does not, but it takes
only leading axes for batch axes. So an array [..., T, H, N] is shown to XLA as [..., H, T, N],
with the layout that leaves its memory as it was; on a GPU the transposes cost nothing.

The call has no derivative or vmap rule of its own: it belongs in the functions of a `Kernel`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding._internals import Buffer, Lowering, new_primitive, set_lowering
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
    lowering: Lowering,
    *,
    target: str,
    operand_axes: Sequence[str],
    results: Any,
    aliases: Any,
    same_in_each_row: Sequence[int],
    attributes: Any,
) -> list[Any]:
    all_axes = [*operand_axes, *(axes for axes, _, _ in results)]
    avals = [*lowering.operand_types, *lowering.result_types]
    batch_ranks = {
        aval.ndim - len(axes) + ("H" in axes) for axes, aval in zip(all_axes, avals, strict=True)
    }
    # Shardy's rule spells out sizes, which a shape-polymorphic export does not have.
    sized = all(isinstance(size, int) for aval in avals for size in aval.shape)
    batch_rank = batch_ranks.pop() if len(batch_ranks) == 1 and sized else 0

    buffers = [
        Buffer(x.shape, x.dtype, _heads_first(axes if batch_rank else "", x.ndim))
        for axes, x in zip(all_axes, avals, strict=True)
    ]
    batch_rule, count = None, len(operand_axes)
    if same_in_each_row and lowering.device_count == 1:
        for i in same_in_each_row:
            shape = list(buffers[i].shape)
            shape[-1 - len(all_axes[i])] = 1
            buffers[i] = dataclasses.replace(buffers[i], shape=tuple(shape))
    elif batch_rank:
        batch_rule = batch_rank, _sharding_rule(batch_rank, buffers[:count], buffers[count:])
    return lowering.call_handler(target, buffers, dict(aliases), dict(attributes), batch_rule)


def _heads_first(axes: str, rank: int) -> tuple[int, ...]:
    order = list(range(rank))
    if "H" in axes:
        first = rank - len(axes)
        order.insert(first, order.pop(first + axes.index("H")))
    return tuple(order)


def _sharding_rule(batch_rank: int, operands: Sequence[Buffer], results: Sequence[Buffer]) -> str:
    """A factor for each batch axis, shared by all arrays; any other axis gets a replicated one."""
    sizes = operands[0].shown_shape[:batch_rank]

    def names(factors: Sequence[int]) -> list[str]:  # Shardy counts i, j ... z, z_1, z_2 ...
        return [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in factors]

    def describe(buffer: Buffer) -> str:
        own = range(len(sizes), len(sizes) + len(buffer.shape) - batch_rank)
        sizes.extend(buffer.shown_shape[batch_rank:])
        return f"[{', '.join(names([*range(batch_rank), *own]))}]"

    mapping = "->".join(f"({', '.join(map(describe, side))})" for side in (operands, results))
    factors = names(range(len(sizes)))
    declared = ", ".join(f"{name}={size}" for name, size in zip(factors, sizes, strict=True))
    replicated = ", ".join(factors[batch_rank:])
    return f"{mapping} {{{declared}}} need_replication={{{replicated}}}"


_call_p = new_primitive("custom_call", _result_avals)
set_lowering(_call_p, _lower)
