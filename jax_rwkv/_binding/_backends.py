"""An op's implementations, as a table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jax_rwkv._binding import dispatch
from jax_rwkv._binding._placement import detach_if_empty
from jax_rwkv._binding.dispatch import Implementation, Plan


class Backend(NamedTuple):
    """One way to run an op. All of an op's back ends take the same operands.

    Attributes:
      name: the value of `implementation` that asks for it.
      function: gives the list of outputs.
      platform: where it runs; None is anywhere. With one, `function` is called as a `Kernel` is,
        and is lowered to its own fallback for any other platform.
      limit: says which of its limits a call breaks, if any, from what `Backends.plan` is given.
    """

    name: Implementation
    function: Callable[..., Sequence[Array]]
    platform: str | None = None
    limit: Callable[..., str | None] = lambda *_: None


class Backends:
    """The rows stand in the order in which `implementation=None` tries them."""

    def __init__(self, op: str, *rows: Backend) -> None:
        self.op, self._rows = op, {row.name: row for row in rows}
        self._portable = next(row for row in rows if row.platform is None)

    def plan(self, implementation: Implementation | None, *call: Any) -> Plan:
        """Chooses a row while tracing. `call` is what the rows' limits look at."""
        dispatch.check_name(self.op, implementation)
        reason = None
        for row in self._rows.values():
            if implementation not in (None, row.name):
                continue
            if row.platform is None:
                return Plan(row.name, reason=reason)
            plan = dispatch.plan(self.op, implementation, row.limit(*call))
            if plan.reason is None:
                return plan._replace(implementation=row.name)
            reason = plan.reason
        raise ValueError(f'{self.op}: it has no implementation "{implementation}".')

    def run(self, plan: Plan, x: Array, /, *operands: Any, **static: Any) -> list[Array]:
        row = self._rows[plan.implementation]
        if any(operand.size == 0 for operand in (x, *operands) if operand is not None):
            row = row if row.platform is None else self._portable  # A kernel needs some work.
        if row.platform is not None:
            return list(row.function(x, *operands, required=plan.required, **static))
        outputs = row.function(dispatch.warn_on_gpu(self.op, plan, x), *operands, **static)
        return [detach_if_empty(y) for y in outputs]
