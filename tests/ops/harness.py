"""Runs an op with its gradients, and holds the results against the oracle's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rwkv._binding.dispatch import default_device

# Bounds on ||x - ref|| / ||ref||, for outputs and for gradients.
BOUNDS = {
    "float64": (1e-12, 1e-12),
    "float32": (1e-4, 2e-4),
    "bfloat16": (6e-3, 8e-3),
    "float16": (6e-3, 8e-3),
}
ILL_CONDITIONED = 5e-2  # In 16 bits only, and only for the gradients that a test names.

QUICK_ON_CPU = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def implementations(*names):
    """Narrows the `implementation` fixture."""
    return pytest.mark.parametrize("implementation", names, indirect=True)


def unflagged(arguments):
    """No padding and no resets, yet the shapes that other tests have compiled."""
    arguments["mask"][:], arguments["reset"][:] = True, False


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def dtype_of(arguments):
    return next(iter(arguments.values())).dtype.name


def widen(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64 if is_float(x) else None), tree)


def compile_for(function, *arguments, targets=(), donate=()):
    """Compiles `function`, failing unless it calls the handlers `targets`."""
    lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
    # On small inputs, optimising and tuning take far longer than running.
    on_cpu = default_device().platform == "cpu"
    options = QUICK_ON_CPU if on_cpu else {"xla_gpu_autotune_level": 0}
    compiled, text = lowered.compile(options), lowered.as_text()
    if "@CustomSPMDPartitioning" in text:  # Such a call gets its handler during compilation.
        text += compiled.as_text()
    for target in targets:
        names = "|".join({target, in_float32(target)})
        assert re.search(rf'@({names})\(|target="({names})"', text), f"{target} is not used"
    return compiled


def trip_counts(text):
    """Of the loops in a lowered program."""
    return set(map(int, re.findall(r"cond \{\s+\S+ = stablehlo.constant dense<(\d+)>", text)))


def in_float32(target):
    """The handler that runs in its place: for the delta rule's sequences, that of WKV-7."""
    return re.sub("delta_rule(?=_forward|_backward)", "wkv7", target)


def targets_of(op, implementation):
    return op.targets if implementation == "cuda" else ()


def bind(op, implementation):
    """The op as a function of one dictionary of arguments."""
    return lambda arguments: op.function(**arguments, implementation=implementation)


def with_gradients(function):
    """(arguments, cotangents) -> (outputs, the gradient of each floating argument)."""

    def run(arguments, cotangents):
        floats = {name: x for name, x in arguments.items() if is_float(x)}
        outputs, pull_back = jax.vjp(lambda floats: tuple(function(arguments | floats)), floats)
        return outputs, pull_back(tuple(cotangents))[0]

    return run


def expect(op, arguments, seed=1, edit=None):
    """Random cotangents, and the oracle's (outputs, gradients) for them."""
    outputs, pull_back = op.oracle(**widen(arguments))
    rng, dtype = np.random.default_rng(seed), dtype_of(arguments)
    state_dtype = "float64" if dtype == "float64" else "float32"
    cotangents = [
        rng.normal(size=x.shape).astype(
            jnp.dtype(state_dtype if name in op.wide_outputs else dtype)
        )
        for name, x in zip(op.outputs, outputs, strict=True)
    ]
    if edit is not None:
        edit(*cotangents)
    return cotangents, (outputs, pull_back(*widen(cotangents)))


def assert_close(actual, expected, bound, name):
    actual = widen(actual)
    assert actual.shape == expected.shape, name
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected), f"NaN in {name}")
    empty = expected < -1e37  # WKV-4's empty exponent, which would drown every other entry.
    np.testing.assert_allclose(actual[empty], expected[empty], 1e-7, err_msg=name)
    actual, expected = (x[~np.isnan(expected) & ~empty] for x in (actual, expected))
    # Inputs are of order 1, which is the scale to use for a result that is 0 in float32.
    size = np.linalg.norm(expected)
    error = np.linalg.norm(actual - expected) / (size if size > 1e-38 else 1)
    assert error <= bound, f"{name}: error {error:.2e} is over {bound:.0e}"


def assert_outputs(op, dtype, actual, expected):
    for name, x, reference in zip(op.outputs, actual, expected, strict=True):
        assert_close(x, reference, BOUNDS[dtype][0], name)


def assert_gradients(dtype, actual, expected, ill_conditioned=()):
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        loose = name in ill_conditioned and jnp.dtype(dtype).itemsize == 2
        bound = ILL_CONDITIONED if loose else BOUNDS[dtype][1]
        assert_close(x, expected[name], bound, f"gradient of {name}")


def assert_results(op, dtype, actual, expected, ill_conditioned=()):
    assert_outputs(op, dtype, actual[0], expected[0])
    assert_gradients(dtype, actual[1], expected[1], ill_conditioned)


_compiled = {}


def run(op, implementation, arguments, cotangents=None):
    """The outputs or, given cotangents, (outputs, gradients). Equal shapes compile once."""
    shapes = tuple((name, x.shape, x.dtype) for name, x in arguments.items())
    key = (op, implementation, jax.default_device.value, shapes, cotangents is None)
    function, inputs = bind(op, implementation), [arguments]
    targets = targets_of(op, implementation) if all(x.size for x in arguments.values()) else ()
    if cotangents is None:
        targets = targets[:1]
    else:
        function, inputs = with_gradients(function), [arguments, cotangents]
    if key not in _compiled:
        _compiled[key] = compile_for(function, *inputs, targets=targets)
    return jax.device_get(_compiled[key](*inputs))


def check(op, implementation, arguments, ill_conditioned=()):
    """Checks every output and gradient, and returns them."""
    dtype = dtype_of(arguments)
    cotangents, expected = expect(op, arguments)
    outputs, gradients = run(op, implementation, arguments, cotangents)
    assert_results(op, dtype, (outputs, gradients), expected, ill_conditioned)
    assert [x.dtype for x in outputs] == [x.dtype for x in cotangents]
    assert all(x.dtype == arguments[name].dtype for name, x in gradients.items())
    if implementation == "cuda" and len(op.targets) > 1:  # Inference is a launch of its own.
        assert_outputs(op, dtype, run(op, implementation, arguments), expected[0])
    return outputs, gradients


def check_function(op, implementation, function, arguments):
    """Checks a function of the arguments that should amount to one call of the op."""
    cotangents, expected = expect(op, arguments)
    compiled = compile_for(
        with_gradients(function), arguments, cotangents, targets=targets_of(op, implementation)
    )
    assert_results(op, dtype_of(arguments), compiled(arguments, cotangents), expected)
    return compiled
