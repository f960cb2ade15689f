"""The path that every recurrence takes from its checked inputs to an implementation."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends, Kernel, Placement, common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.recurrence._tokens import Step, pooled

Limit = Callable[[Sequence[Array]], str | None]  # The kernels' limit that such inputs break.


class Layout(NamedTuple):
    """A letter for each axis of an op's arrays, after B and T. The first may be sharded.

    Attributes:
      inputs: of each one. An input that has neither B nor T is shared by all rows and tokens.
      state: such as "HKV". An axis that is named by a digit has that size.
      lead: the position and name of the input that the output is like. Where inputs differ in an
        axis, as grouped heads do, the state has its size.
      empty: makes the empty state of zeros.
    """

    inputs: tuple[str, ...]
    state: str
    lead: tuple[int, str]
    empty: Callable[[Array], Array] = lambda zeros: zeros

    @property
    def token(self) -> str:
        return self.inputs[self.lead[0]]

    def state_shape(self, inputs: Sequence[Array]) -> tuple[int, ...]:
        lead, sizes = inputs[self.lead[0]], dict[str, int]()
        for axes, x in (*zip(self.inputs, inputs, strict=True), (self.token, lead)):
            sizes |= zip(axes[::-1], x.shape[::-1], strict=False)
        return (lead.shape[0], *(sizes[a] if a in sizes else int(a) for a in self.state))


def head_limit(inputs: Sequence[Array]) -> str | None:
    """The limit of the WKV kernels with a square state."""
    return dispatch.head_limit(inputs[0].shape[-1], inputs[0].dtype)


def step_backends(
    op: str, definition: Step, kernels: Sequence[Kernel], limit: Limit
) -> dict[bool, Backends]:
    """By whether the state is a pool, as `kernels` are. One token has no chunks for "xla"."""
    return {
        in_pool: Backends(
            f"{op}_step",
            Backend("cuda", kernels[in_pool], "cuda", limit),
            Backend("xla", function),
            Backend("reference", function),
        )
        for in_pool, function in ((False, definition), (True, pooled(definition)))
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """An op that carries a state along T, and its back ends.

    Those take the inputs, then `state, mask, reset` for a sequence, or `state, reset` for a step,
    and `slots` after them for a pool. An input that all rows and tokens share reaches them in the
    state's dtype, with a copy for each row. Their limits look at the list of inputs.
    """

    layout: Layout
    sequences: Backends
    steps: Mapping[bool, Backends]

    def sequence(
        self,
        inputs: Sequence[Array],
        state: ArrayLike | None,
        mask: ArrayLike | None,
        reset: ArrayLike | None,
        implementation: Implementation | None,
        **static: Hashable,
    ) -> tuple[Array, Array]:
        op, (position, lead) = self.sequences.op, self.layout.lead
        rows = inputs[position].shape[:2]
        state = self._check_state(op, state, inputs, in_pool=False)
        mask = checks.flags(op, "mask", mask, "B, T", rows, lead)
        reset = checks.flags(op, "reset", reset, "B, T", rows, lead)
        plan = self.sequences.plan(implementation, inputs)
        options = tuple(static.items())
        result: tuple[Array, Array] = _sequence(self, plan, options, inputs, state, mask, reset)
        return result

    def step(
        self,
        inputs: Sequence[Array],
        state: ArrayLike | None,
        slots: ArrayLike | None,
        reset: ArrayLike | None,
        implementation: Implementation | None,
        **static: Hashable,
    ) -> tuple[Array, Array]:
        backends, (position, lead) = self.steps[slots is not None], self.layout.lead
        op, batch = backends.op, inputs[position].shape[0]
        state = self._check_state(op, state, inputs, in_pool=slots is not None)
        if slots is not None:
            if state is None:
                axes = ", ".join(self.layout.state)
                raise ValueError(f"{op}: with slots, state must be a pool [P, {axes}]; got None.")
            slots = checks.slots(op, slots, batch, state.shape[0], lead)
        reset = checks.flags(op, "reset", reset, "B", (batch,), lead)
        plan, options = backends.plan(implementation, inputs), tuple(static.items())
        result: tuple[Array, Array] = _step(self, plan, options, inputs, state, slots, reset)
        return result

    def _check_state(
        self, op: str, state: ArrayLike | None, inputs: Sequence[Array], *, in_pool: bool
    ) -> Array | None:
        if state is None:
            return None
        axes, shape = ", ".join(self.layout.state), self.layout.state_shape(inputs)
        position, lead = self.layout.lead
        return checks.state(op, state, axes, shape, lead, inputs[position].dtype, pooled=in_pool)


@partial(jax.jit, static_argnames=("op", "plan", "options"))
def _sequence(
    op: Recurrence,
    plan: Plan,
    options: tuple[tuple[str, Hashable], ...],
    inputs: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    layout, lead, token = op.layout, op.layout.lead[0], op.layout.token
    operands = [inputs[lead], *inputs, state, mask, reset]
    placement = common_placement(op.sequences.op, f"BT{token}", operands, token[0])
    inputs = _place(placement, layout, inputs, "BT")
    if state is not None:
        state = placement.broadcast(state, f"B{layout.state}", layout.state_shape(inputs))
    mask, reset = (placement.put_optional(flags, "BT") for flags in (mask, reset))
    if mask is not None and reset is not None:
        reset &= mask
    if any(x.size == 0 for x in inputs):
        return jnp.zeros_like(inputs[lead]), _or_empty(state, placement, layout, inputs)
    y, state = op.sequences.run(plan, *inputs, state, mask, reset, **dict(options))
    return y, state


@partial(jax.jit, static_argnames=("op", "plan", "options"))
def _step(
    op: Recurrence,
    plan: Plan,
    options: tuple[tuple[str, Hashable], ...],
    inputs: Sequence[Array],
    state: Array | None,
    slots: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    backends, layout = op.steps[slots is not None], op.layout
    lead, token = layout.lead[0], layout.token
    operands = [inputs[lead], *inputs, state, slots, reset]
    placement = common_placement(backends.op, f"B{token}", operands, token[0])
    row = "B" if slots is None else "_"  # Any row may use any slot, so a pool's rows stay together.
    inputs = _place(placement, layout, inputs, row)
    reset = placement.put_optional(reset, row)
    state = _or_empty(state, placement, layout, inputs)
    if slots is None:
        pooling = []
        state = placement.broadcast(state, f"B{layout.state}", layout.state_shape(inputs))
    else:
        state, pooling = placement.put(state, f"P{layout.state}"), [placement.put(slots, row)]
    if any(x.size == 0 for x in (*inputs, state)):
        return placement.put(jnp.zeros_like(inputs[lead]), f"B{token}"), state
    y, state = backends.run(plan, *inputs, state, reset, *pooling, **dict(options))
    return placement.put(y, f"B{token}"), state


def _place(
    placement: Placement, layout: Layout, inputs: Sequence[Array], outer: str
) -> list[Array]:
    """Puts the inputs on one sharding. `outer` names the axes in front of a token's."""
    lead = inputs[layout.lead[0]]

    def place(x: Array, axes: str) -> Array:
        if x.ndim > len(axes):
            return placement.put(x, outer + axes)
        x = x.astype(checks.state_dtype(lead.dtype))
        return placement.broadcast(x[None], outer[0] + axes, (lead.shape[0], *x.shape))

    return list(map(place, inputs, layout.inputs))


def _or_empty(
    state: Array | None, placement: Placement, layout: Layout, inputs: Sequence[Array]
) -> Array:
    if state is not None:
        return state
    dtype = checks.state_dtype(inputs[layout.lead[0]].dtype)
    return layout.empty(placement.zeros(f"B{layout.state}", layout.state_shape(inputs), dtype))
