"""The path that every WKV op takes from its checked inputs to an implementation."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Kernel, Placement, common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.recurrence._tokens import or_empty, pooled

Function = Callable[..., Sequence[Array]]


class Layout(NamedTuple):
    """The axes of a token and of a state after the batch, a letter each, and what they imply."""

    token_axes: str  # The first may be sharded.
    state_axes: str
    or_empty: Callable[[Array | None, Array, str], Array]
    limit: Callable[[Array], str | None]  # The kernels' limit that such activations break.

    def state_shape(self, x: Array) -> tuple[int, ...]:
        """For activations `x`. An axis that is named by a digit has that size."""
        sizes = dict(zip(self.token_axes[::-1], x.shape[::-1], strict=False))
        return (x.shape[0], *(sizes[a] if a in sizes else int(a) for a in self.state_axes))


MATRIX = Layout("HN", "HNN", or_empty, lambda x: dispatch.head_limit(x.shape[-1], x.dtype))


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A WKV op and its implementations.

    Those take the inputs, then `state, mask, reset` for a sequence, or `state, reset` for a step,
    and `slots` after them for a pool. An input that all rows and tokens share reaches them in the
    state's dtype, with a copy for each row.
    """

    name: str
    layout: Layout
    lead: tuple[int, str]  # Position and name of the input that the others must match.
    reference: Function
    xla: Function
    cuda: Kernel
    reference_step: Callable[..., tuple[Array, Array]]
    cuda_step: Kernel
    cuda_step_pooled: Kernel

    def sequence(
        self,
        inputs: Sequence[Array],
        state: ArrayLike | None,
        mask: ArrayLike | None,
        reset: ArrayLike | None,
        implementation: Implementation | None,
    ) -> tuple[Array, Array]:
        op, x, lead = self.name, inputs[self.lead[0]], self.lead[1]
        state = self._check_state(op, state, x, in_pool=False)
        mask = checks.flags(op, "mask", mask, "B, T", x.shape[:2], lead)
        reset = checks.flags(op, "reset", reset, "B, T", x.shape[:2], lead)
        plan = dispatch.plan(op, implementation, self.layout.limit(x))
        result: tuple[Array, Array] = _sequence(self, plan, inputs, state, mask, reset)
        return result

    def step(
        self,
        inputs: Sequence[Array],
        state: ArrayLike | None,
        slots: ArrayLike | None,
        reset: ArrayLike | None,
        implementation: Implementation | None,
    ) -> tuple[Array, Array]:
        op, x, lead = f"{self.name}_step", inputs[self.lead[0]], self.lead[1]
        state = self._check_state(op, state, x, in_pool=slots is not None)
        if slots is not None:
            if state is None:
                axes = ", ".join(self.layout.state_axes)
                raise ValueError(f"{op}: with slots, state must be a pool [P, {axes}]; got None.")
            slots = checks.slots(op, slots, x.shape[0], state.shape[0], lead)
        reset = checks.flags(op, "reset", reset, "B", x.shape[:1], lead)
        plan = dispatch.plan(op, implementation, self.layout.limit(x))
        result: tuple[Array, Array] = _step(self, plan, inputs, state, slots, reset)
        return result

    def _check_state(
        self, op: str, state: ArrayLike | None, x: Array, *, in_pool: bool
    ) -> Array | None:
        if state is None:
            return None
        axes, shape = ", ".join(self.layout.state_axes), self.layout.state_shape(x)
        return checks.state(op, state, axes, shape, self.lead[1], x.dtype, pooled=in_pool)


@partial(jax.jit, static_argnames=("op", "plan"))
def _sequence(
    op: Recurrence,
    plan: Plan,
    inputs: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    layout, lead = op.layout, op.lead[0]
    token = layout.token_axes
    operands = [inputs[lead], *inputs, state, mask, reset]
    placement = common_placement(op.name, f"BT{token}", operands, token[0])
    inputs = _place(placement, inputs, inputs[lead], "BT", token)
    x = inputs[lead]
    if state is not None:
        state = placement.broadcast(state, f"B{layout.state_axes}", layout.state_shape(x))
    mask, reset = (placement.put_optional(flags, "BT") for flags in (mask, reset))
    if mask is not None and reset is not None:
        reset &= mask
    if x.size == 0:
        return jnp.zeros_like(x), layout.or_empty(state, x, f"T{token}")
    inputs[lead] = dispatch.warn_on_gpu(op.name, plan, x)
    run: dict[Implementation, Function] = {
        "cuda": partial(op.cuda, required=plan.required),
        "xla": op.xla,
        "reference": op.reference,
    }
    y, state = run[plan.implementation](*inputs, state, mask, reset)
    return y, state


@partial(jax.jit, static_argnames=("op", "plan"))
def _step(
    op: Recurrence,
    plan: Plan,
    inputs: Sequence[Array],
    state: Array | None,
    slots: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    name, layout, lead = f"{op.name}_step", op.layout, op.lead[0]
    token = layout.token_axes
    operands = [inputs[lead], *inputs, state, slots, reset]
    placement = common_placement(name, f"B{token}", operands, token[0])
    row = "B" if slots is None else "_"  # Any row may use any slot, so a pool's rows stay together.
    inputs = _place(placement, inputs, inputs[lead], row, token)
    x = inputs[lead]
    reset = placement.put_optional(reset, row)
    state = layout.or_empty(state, x, token)
    fallback: Function
    if slots is None:
        kernel, fallback, pooling = op.cuda_step, op.reference_step, []
        state = placement.broadcast(state, f"B{layout.state_axes}", layout.state_shape(x))
    else:
        kernel, fallback = op.cuda_step_pooled, pooled(op.reference_step)
        state, pooling = placement.put(state, f"P{layout.state_axes}"), [placement.put(slots, row)]
    if x.size == 0 or state.size == 0:
        return placement.put(jnp.zeros_like(x), f"B{token}"), state
    inputs[lead] = dispatch.warn_on_gpu(name, plan, x)
    # One token has no chunks, so "xla" is the definition.
    run = partial(kernel, required=plan.required) if plan.implementation == "cuda" else fallback
    y, state = run(*inputs, state, reset, *pooling)
    return placement.put(y, f"B{token}"), state


def _place(
    placement: Placement, inputs: Sequence[Array], lead: Array, outer: str, token: str
) -> list[Array]:
    """Puts the inputs on one sharding. `outer` names the axes in front of a token's."""

    def per_row(x: Array) -> Array:
        x = x.astype(checks.state_dtype(lead.dtype))
        return placement.broadcast(x[None], outer[0] + token, (lead.shape[0], *x.shape))

    return [placement.put(x, outer + token) if x.ndim == lead.ndim else per_row(x) for x in inputs]
