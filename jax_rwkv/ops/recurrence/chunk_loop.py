"""The outer loop of the "xla" recurrences: it chains calls on spans of the tokens.

Each span is sliced from the sequences as they lie, and its results are written in place. JAX would
differentiate such a slice into a sum of whole sequences at every step, so the backward loop is
written here. Forward mode and higher derivatives scan over a copy that has the spans in front.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv._binding import Deferred, zeros_of
from jax_rwkv.ops.recurrence._tokens import expand, or_empty
from jax_rwkv.ops.recurrence.chunk_spans import Schedule, Spans

Arrays = Sequence[Array]
Sequential = Callable[..., tuple[Array, Array]]  # (*inputs, state, mask, reset) -> (y, state)


# A CPU wants its working set in cache; an accelerator wants few, large kernels. On a CPU,
# XLA converts all of a 16-bit array whenever a loop writes a slice of it.
CPU_SCHEDULE = Schedule(chunk=16, span=1, levels_at_once=True, widen_first=True)
ACCELERATOR_SCHEDULE = Schedule(
    chunk=32, span=8, levels_at_once=False, widen_first=False, by_halves=True, flattens=True
)


@dataclasses.dataclass(frozen=True)
class Rule:
    """A recurrence whose inputs are [..., T, *token], or [..., *token] if all tokens share one."""

    on_span: Sequential  # Takes a `Schedule` after its operands. The length is `schedule.tokens`.
    by_tokens: Sequential | None  # A CPU's quickest for inference, and for a tiny state.
    lead: int  # The position of the input that y is like.
    token_rank: int = 2

    def __call__(self, *operands: Any, **static: Hashable) -> tuple[Array, Array]:
        """As `by_tokens`, but scheduled for the platform that it is lowered for."""
        *inputs, state, mask, reset = operands
        if state is None:  # Keys come first.
            state = or_empty(None, inputs[self.lead], "THV", keys=inputs[0].shape[-1])
        length, on_cpu = inputs[self.lead].shape[-1 - self.token_rank], CPU_SCHEDULE
        if self.by_tokens is not None and _is_tiny(inputs[0]):
            on_cpu = on_cpu._replace(chunk=1, span=1, flattens=True)
        schedules = ACCELERATOR_SCHEDULE.fitted(length), on_cpu.fitted(length)
        loop = _Loop(self, tuple(static.items()), schedules, mask is not None, reset is not None)
        y, final = loop(*inputs, state, *(x for x in (mask, reset) if x is not None))
        if mask is not None:  # Zero inputs would still spread a NaN within the state.
            final = jnp.where(expand(mask.any(-1), state), final, state)
        return y, final


def _is_tiny(x: Array) -> bool:
    """Whether the state of `x` [..., T, H, N] stays in cache, and one per token is affordable."""
    if not isinstance(x.size, int):
        return False
    time, _, size = x.shape[-3:]
    return size < 64 and x.size * size <= min(time * 2**15, 2**25)


@dataclasses.dataclass(frozen=True)
class _Loop(Deferred):
    """Takes the inputs, the state, and those of the mask and the resets that there are.

    The residuals are each schedule's states before its spans. The other platform's are never read.
    """

    rule: Rule
    static: tuple[tuple[str, Hashable], ...]
    schedules: tuple[Schedule, Schedule]  # By whether it is lowered for a CPU.
    has_mask: bool
    has_reset: bool

    def _parts(self, operands: Sequence[Any]) -> tuple[list[Any], Any, list[Any]]:
        *inputs, state = operands[: len(operands) - self.has_mask - self.has_reset]
        flags = iter(operands[len(inputs) + 1 :])
        return inputs, state, [next(flags) if x else None for x in (self.has_mask, self.has_reset)]

    def _spans(self, on_cpu: bool, operands: Sequence[Any], *, copied: bool = False) -> Spans:
        lead = operands[self.rule.lead]
        time = lead.ndim - 1 - self.rule.token_rank
        schedule = self.schedules[on_cpu]
        if copied:  # It is then differentiated in any mode.
            schedule = schedule._replace(by_halves=False)
        return Spans(schedule, time, lead.shape[time], lead.ndim, copied)

    def output_types(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[self.rule.lead], self._parts(operands)[1]]

    def residual_types(self, operands: Sequence[Any]) -> list[Any]:
        state = self._parts(operands)[1]
        return [self._spans(on_cpu, operands).type_of_states(state) for on_cpu in (False, True)]

    def _on_span(
        self, spans: Spans, index: Array, flags: Sequence[Any], inputs: Arrays, state: Array
    ) -> tuple[Array, Array]:
        if (real := spans.real(index)) is not None:
            mask, reset = flags
            flags = real if mask is None else mask & real, None if reset is None else reset & real
        y, state = _run_span(self.rule, self.static, spans.schedule, *inputs, state, *flags)
        return y, state

    def define(self, on_cpu: bool, *operands: Array) -> Arrays:
        spans, (inputs, state, flags) = (
            self._spans(on_cpu, operands, copied=True),
            self._parts(operands),
        )
        inputs = spans.widened(inputs, state)

        @partial(jax.checkpoint, prevent_cse=False)
        def step(state: Array, span: Any) -> tuple[Array, Array]:
            index, sliced, flags = span
            own = [x if piece is None else piece for x, piece in zip(inputs, sliced, strict=True)]
            y, state = self._on_span(spans, index, flags, own, state)
            return state, y

        sequences = [x if spans.has_time(x) else None for x in inputs]
        pieces = jax.tree.map(spans.stacked, (sequences, flags))
        state, y = lax.scan(step, state, (spans.indices(), *pieces))
        return spans.unstacked(y).astype(operands[self.rule.lead].dtype), state

    def infer(self, on_cpu: bool, *operands: Array) -> Arrays:
        if on_cpu and self.rule.by_tokens is not None:
            inputs, state, flags = self._parts(operands)
            return self.rule.by_tokens(*inputs, state, *flags, **dict(self.static))
        return self.forward(on_cpu, *operands)[:2]

    def forward(self, on_cpu: bool, *operands: Array) -> Arrays:
        spans, (inputs, state, flags) = self._spans(on_cpu, operands), self._parts(operands)
        inputs = spans.widened(inputs, state)
        read, lead = spans.reader(inputs, flags), inputs[self.rule.lead]

        def step(carry: Any, index: Array) -> tuple[Any, None]:
            state, y, states = carry
            inputs, flags = read(index)
            piece, after = self._on_span(spans, index, flags, inputs, state)
            y = spans.write_new(y, piece, index)
            return (after, y, spans.save(states, state, index)), None

        types = self.residual_types([jax.typeof(x) for x in operands])
        saved = [zeros_of(x) for x in types]
        start = state, spans.blank(lead), saved[on_cpu]
        (state, y, saved[on_cpu]), _ = lax.scan(step, start, spans.indices())
        return spans.finished(y, operands[self.rule.lead]), state, *saved

    def backward(
        self,
        on_cpu: bool,
        moving: Sequence[int],
        operands: Arrays,
        residuals: Arrays,
        cotangents: Arrays,
    ) -> Arrays:
        spans, (inputs, state, flags) = self._spans(on_cpu, operands), self._parts(operands)
        *inputs, dy = spans.widened([*inputs, cotangents[0]], state)
        read = spans.reader([*inputs, dy], flags)

        def step(carry: Any, index: Array) -> tuple[Any, None]:
            (*inputs, dy), flags = read(index)
            function = partial(self._on_span, spans, index, flags)
            _, pull_back = jax.vjp(function, inputs, spans.saved(residuals[on_cpu], index))
            pieces, d_state = pull_back((dy, carry[1]))
            return (list(map(partial(spans.write, index=index), carry[0], pieces)), d_state), None

        start = list(map(spans.blank, inputs)), cotangents[1]
        (gradients, d_state), _ = lax.scan(step, start, spans.indices(), reverse=True)
        gradients = [*map(spans.finished, gradients, operands), d_state]
        return [gradients[i] for i in moving]


@partial(jax.jit, static_argnums=(0, 1, 2))  # So that both passes share one trace.
def _run_span(rule: Rule, static: Any, schedule: Schedule, *operands: Any) -> tuple[Array, Array]:
    if schedule.chunk == 1 and rule.by_tokens is not None:
        return rule.by_tokens(*operands, **dict(static))
    return rule.on_span(*operands, schedule, **dict(static))
