"""The ops under JAX's transformations."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from selection import (
    binding,
    binding_of_each_kind,
    binding_on_cuda,
    on_cuda,
    on_own_handlers,
    on_own_kernels,
    once_per_function,
    sample,
    unsampled_ops_only,
)

from . import harness
from .harness import bind, compile_for, implementations, targets_of, with_gradients


@pytest.fixture
def op(any_op):
    return any_op


def small(op, **options):
    """Two tokens a chunk keep "xla" quick to compile; its longer chunks are tested elsewhere."""
    return op.make(**{"B": 3, "T": 2, "H": 2, "N": 8, "C": 8} | options)


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def floats_of(arguments):
    return {name: x for name, x in arguments.items() if harness.is_float(x)}


@binding_on_cuda
@once_per_function
@on_cuda
@sample(implementation="xla", op=lambda op: op.own_kernels and op in cases.RECURRENCES)
def test_eager(op, implementation):
    arguments = small(op)
    cotangents, expected = harness.expect(op, arguments)
    actual = with_gradients(bind(op, implementation))(arguments, cotangents)
    harness.assert_results(op, "float32", actual, expected)


@implementations("cuda")
@binding_on_cuda
@on_own_kernels
def test_with_jit_disabled(op, implementation):
    arguments = small(op)
    with jax.disable_jit():
        actual = bind(op, implementation)(arguments)
    harness.assert_outputs(op, "float32", actual, op.oracle(**harness.widen(arguments))[0])


@implementations("cuda", "xla")
@pytest.mark.parametrize("mapped", ["first", "state", "flags", "parameters", "all"])
@binding_on_cuda(mapped=("first", "state", "parameters", "all"))
@on_own_handlers
@on_cuda(mapped="parameters")
@sample(implementation="xla", mapped="all")
def test_vmap_of_the_gradient(op, implementation, mapped):
    variants = [small(op, seed=seed) for seed in range(3)]
    names = {
        "first": list(op.inputs)[:1],
        "state": ["state"] if "state" in op.inputs else floats_of(variants[0]).keys() - {"x"},
        "flags": [name for name, x in variants[0].items() if not harness.is_float(x)],
        "parameters": op.parameters,
        "all": list(op.inputs),
    }[mapped]
    if not names:
        pytest.skip("the op has no such arguments")
    rows = [{name: variant[name] for name in names} for variant in variants]
    cotangents, expected = stack([harness.expect(op, variants[0] | row) for row in rows])
    function = with_gradients(bind(op, implementation))
    mapping = jax.vmap(lambda row, cotangents: function(variants[0] | row, cotangents), (-1, 0))
    inputs = (jax.tree.map(lambda x: np.moveaxis(x, 0, -1), stack(rows)), cotangents)
    actual = compile_for(mapping, *inputs, targets=targets_of(op, implementation))(*inputs)
    harness.assert_results(op, "float32", actual, expected)


@binding_on_cuda
@once_per_function
@on_cuda
def test_gradient_of_nested_vmap(op, implementation):
    grid = [[small(op, seed=3 * i + j, without=op.optional) for j in range(3)] for i in range(2)]
    cotangents, expected = stack([stack([harness.expect(op, x) for x in row]) for row in grid])
    function = with_gradients(jax.vmap(jax.vmap(bind(op, implementation))))
    inputs = (stack(map(stack, grid)), cotangents)
    actual = compile_for(function, *inputs, targets=targets_of(op, implementation))(*inputs)
    harness.assert_results(op, "float32", actual, expected)


@implementations("cuda")
@binding_on_cuda
def test_nested_vmap_over_different_arguments(op, implementation):
    variants, (first, *_) = [small(op, seed=seed) for seed in range(3)], op.inputs
    firsts = [{first: x.pop(first)} for x in variants][:2]

    def inner(first):
        return jax.vmap(lambda rest: bind(op, implementation)(first | rest), axis_size=3)(
            stack(variants)
        )

    def oracle(arguments):
        return op.oracle(**harness.widen(arguments))[0]

    expected = stack([stack([oracle(first | rest) for rest in variants]) for first in firsts])
    compiled = compile_for(jax.vmap(inner), stack(firsts), targets=op.targets[:1])
    harness.assert_outputs(op, "float32", compiled(stack(firsts)), expected)


@implementations("cuda")
@binding_on_cuda
def test_vmap_over_nothing(op, implementation):
    arguments = small(op)
    outputs = jax.vmap(bind(op, implementation))({n: x[None][:0] for n, x in arguments.items()})
    expected, _ = op.oracle(**harness.widen(arguments))
    assert [x.shape for x in outputs] == [(0, *x.shape) for x in expected]


@implementations("cuda", "xla")
@binding_on_cuda
@on_cuda
def test_jacrev(op, implementation):
    arguments = small(op, B=1, H=1)
    outputs, pull_back = op.oracle(**harness.widen(arguments))
    basis = np.eye(outputs[0].size).reshape(-1, *outputs[0].shape)
    expected = stack([pull_back(one, *map(np.zeros_like, outputs[1:])) for one in basis])
    jacobian = jax.jacrev(lambda floats: bind(op, implementation)(arguments | floats)[0].ravel())
    floats = floats_of(arguments)
    backward = targets_of(op, implementation)[1:2]  # A Jacobian alone may need no forward kernel.
    actual = compile_for(jacobian, floats, targets=backward)(floats)
    harness.assert_gradients("float32", actual, expected)


def derivative_along(function, arguments, direction):
    """A central difference in float64, good to about 1e-9."""
    arguments, direction = harness.widen((arguments, direction))
    ahead, behind = (
        function(arguments | {name: arguments[name] + step * x for name, x in direction.items()})
        for step in (1e-5, -1e-5)
    )
    return jax.tree.map(lambda x, y: (x - y) / 2e-5, ahead, behind)


@implementations("xla", "reference")
@binding(op=(cases.wkv7, cases.mm8), implementation="xla")
@once_per_function
@sample(implementation="xla")
def test_forward_mode(op, implementation):
    arguments, direction = small(op, T=19), floats_of(small(op, T=19, seed=5))

    def push(floats, direction):
        return jax.jvp(lambda x: bind(op, implementation)(arguments | x), [floats], [direction])[1]

    inputs = (floats_of(arguments), direction)
    expected = derivative_along(lambda x: op.oracle(**x)[0], arguments, direction)
    harness.assert_outputs(op, "float32", compile_for(push, *inputs)(*inputs), expected)


@implementations("cuda", "xla")
@pytest.mark.parametrize("outer", ["reverse", "forward"])
@binding_on_cuda
@on_cuda(outer="reverse")
def test_second_derivatives(op, implementation, outer):
    arguments, direction = small(op), floats_of(small(op, seed=5))

    # Half the squared outputs: the cotangents then depend on the inputs too.
    def loss(floats):
        return sum(jnp.sum(x**2) / 2 for x in bind(op, implementation)(arguments | floats))

    def oracle_gradient(arguments):
        outputs, pull_back = op.oracle(**arguments)
        return pull_back(*outputs)

    def hessian_times(floats, direction):
        if outer == "forward":
            return jax.jvp(jax.grad(loss), [floats], [direction])[1]
        return jax.vjp(jax.grad(loss), floats)[1](direction)[0]

    inputs = (floats_of(arguments), direction)
    expected = derivative_along(oracle_gradient, arguments, direction)
    harness.assert_gradients("float32", compile_for(hessian_times, *inputs)(*inputs), expected)


@implementations("cuda", "xla")
@binding_on_cuda
@on_cuda
def test_scan_over_checkpointed_layers(op, implementation):
    layers = [small(op, seed=seed) for seed in range(3)]
    cotangents, expected = stack([harness.expect(op, layer) for layer in layers])
    function = with_gradients(lambda x: jax.lax.map(jax.checkpoint(bind(op, implementation)), x))
    inputs = (stack(layers), cotangents)
    actual = compile_for(function, *inputs, targets=targets_of(op, implementation))(*inputs)
    harness.assert_results(op, "float32", actual, expected)


@binding_of_each_kind
@unsampled_ops_only
def test_checkpoint_saves_no_cuda_residual_in_its_first_pass(recurrence):
    arguments = small(recurrence)
    cotangents, _ = harness.expect(recurrence, arguments)
    function = with_gradients(jax.checkpoint(bind(recurrence, "cuda")))
    text = jax.jit(function).lower(arguments, cotangents).as_text()
    target = harness.in_float32(recurrence.targets[0])
    calls = [line for line in text.splitlines() if f"@{target}(" in line]
    assert len(calls) == 2
    empty_results = sorted(call.rsplit("->", 1)[1].count("x0x") for call in calls)
    assert empty_results[1] == empty_results[0] + 1


@implementations("cuda")
@pytest.mark.parametrize(
    "op", [op for op in cases.OPS if "state" in op.inputs], ids=lambda op: op.name
)
@binding_on_cuda
@on_own_handlers
def test_a_donated_state_is_reused(op, implementation):
    arguments = op.make()
    expected, _ = op.oracle(**harness.widen(arguments))
    state = jnp.array(arguments.pop("state"))

    def function(state, arguments):
        return bind(op, implementation)(arguments | {"state": state})

    compiled = compile_for(function, state, arguments, donate=0)
    assert compiled.memory_analysis().alias_size_in_bytes == state.nbytes
    harness.assert_outputs(op, "float32", compiled(state, arguments), expected)


@implementations("cuda")
@binding_on_cuda
def test_donating_every_input_spoils_no_gradient(op, implementation):
    arguments = small(op)
    cotangents, expected = harness.expect(op, arguments)
    floats = jax.tree.map(jnp.array, floats_of(arguments))

    def function(floats):
        return with_gradients(bind(op, implementation))(arguments | floats, cotangents)

    actual = compile_for(function, floats, targets=op.targets, donate=0)(floats)
    assert any(x.is_deleted() for x in floats.values())
    harness.assert_results(op, "float32", actual, expected)
