"""Marks that choose among a test's cases, since compiling each case is what takes time.

`sample(...)` names the cases that a sampled op takes; without the mark it takes all of them.
`binding(...)` names the cases for `pytest --binding`. `pytest --exhaustive` ignores both.

Each keyword is a parameter of the test, with a value, a tuple of values or a predicate; `op` stands
for the op under any name. A case must fit every keyword of one mark, and marks may be stacked.
"""

import cases
import pytest

sample, binding = pytest.mark.sample, pytest.mark.binding
once_per_function = pytest.mark.once_per_function

unsampled_ops_only = sample(op=())
on_cuda = sample(implementation="cuda")
on_own_handlers = on_cuda(op=lambda op: op.own_handlers)
on_own_kernels = on_cuda(op=lambda op: op.own_kernels)

# One op for each kind of `Kernel`: with a residual, on a pool, linear, and without a residual.
binding_of_each_kind = binding(op=(cases.wkv7, cases.wkv7_step_pooled, cases.mm8, cases.post_op))
binding_on_cuda = binding_of_each_kind(implementation="cuda")

MARKERS = (
    "sample(**parameters): the cases that a sampled op takes",
    "binding(**parameters): the cases that show whether a new JAX works",
    'once_per_function: leaves out "reference" where it is the same function as "xla"',
)


def _parameters(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    ops = [x for x in given.values() if isinstance(x, cases.Op)]
    return given | {"op": ops[0]} if ops else given


def _fits(item, mark):
    parameters = _parameters(item)
    if unknown := mark.kwargs.keys() - parameters.keys():
        raise pytest.UsageError(f"{item.nodeid} has no parameter {min(unknown)} for {mark.name}.")

    def allows(wanted, value):
        if callable(wanted):
            return wanted(value)
        return value in (wanted if isinstance(wanted, tuple) else [wanted])

    return all(allows(wanted, parameters[name]) for name, wanted in mark.kwargs.items())


def is_default(item):
    parameters = _parameters(item)
    op, marks = parameters.get("op"), list(item.iter_markers("sample"))
    if not isinstance(op, cases.Op):
        return True
    repeats = parameters.get("implementation") == "reference" and not op.own_xla
    if repeats and item.get_closest_marker("once_per_function"):
        return False
    return not (op.sampled and marks) or any(_fits(item, mark) for mark in marks)


def is_binding(item):
    return any(_fits(item, mark) for mark in item.iter_markers("binding"))
