"""Sizes past CUDA's grid limits and 32-bit offsets.

The inputs repeat a small pattern, laid out on the device, so that the oracle need only run on the
pattern. Each test also has a small size, which checks the test itself where there is no GPU.
"""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from . import harness
from .harness import bind, with_gradients

PERIOD = 128  # In tokens. Typical decay leaves nothing of the state after so many.


def small_and_large(name, small, *large):
    return pytest.mark.parametrize(
        name, [small, *(pytest.param(size, marks=pytest.mark.gpu) for size in large)], ids=str
    )


def check_rows(op, rows, dtype, **sizes):
    """Holds every 7 rows, as a group, to the bounds."""
    arguments = op.make(dtype, B=7, **sizes)
    cotangents, expected = harness.expect(op, arguments)
    # Gradients are linear in the cotangents, so a weight stands for the repeats of a row.
    repeats = np.bincount(np.arange(rows) % 7)
    _, pull_back = op.oracle(**harness.widen(arguments))
    totals = pull_back(*((x.T * repeats).T for x in harness.widen(cotangents)))
    for name in op.parameters:
        del expected[1][name]

    def worst_errors(arguments, cotangents, expected):
        def spread(x):
            return x[jnp.arange(rows) % 7]

        def worst(actual, pattern):
            squares = jnp.square(actual.astype(jnp.float32) - spread(pattern))
            by_row = jnp.pad(squares.reshape(rows, -1).sum(-1), (0, -rows % 7))
            errors = jnp.sqrt(by_row.reshape(-1, 7).sum(-1) / jnp.square(pattern).sum())
            return jnp.nan_to_num(errors, nan=jnp.inf).max()

        arguments = {n: x if n in op.parameters else spread(x) for n, x in arguments.items()}
        actual = with_gradients(bind(op, "cuda"))(arguments, map(spread, cotangents))
        sums = {name: actual[1].pop(name) for name in op.parameters}
        return jax.tree.map(worst, actual, expected), sums

    inputs = (arguments, cotangents, jax.tree.map(np.float32, expected))
    compiled = harness.compile_for(worst_errors, *inputs, targets=op.targets)
    (outputs, gradients), sums = compiled(*inputs)
    harness.assert_gradients(dtype, sums, {name: totals[name] for name in op.parameters})
    assert max(map(float, outputs)) <= harness.BOUNDS[dtype][0], outputs
    assert max(map(float, gradients.values())) <= harness.BOUNDS[dtype][1], gradients


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@small_and_large("rows", 9, 65_537)
def test_cuda_computes_every_row(recurrence, rows, dtype):
    # A state per row is 1 GB: leave it out, and leave room for the other workers.
    check_rows(recurrence, rows, dtype, without=["state"], T=3, H=1)


@small_and_large("rows", 9, 2050)
def test_cuda_steps_every_row(recurrence, rows):
    check_rows(recurrence.step, rows, "bfloat16", H=32, N=32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@small_and_large("time", 4 * PERIOD + 1, 65_537)
def test_cuda_computes_every_token(recurrence, time, dtype):
    def periodic(x, length):
        return x[:, np.arange(length) % PERIOD]

    # Tokens away from both ends give the results of the middle period of a short run.
    short = 3 * PERIOD + time % PERIOD
    token = np.arange(time)
    source = np.where(token < PERIOD, token, PERIOD + token % PERIOD)
    source[2 * PERIOD - short :] = np.arange(2 * PERIOD, short)

    def repeat(dy, dstate):
        dy[:] = periodic(dy, short)

    def forget(arguments):
        if "log_decay" in recurrence.parameters:
            arguments["log_decay"] -= 0.2

    def inputs(length):
        shared = recurrence.parameters
        return {name: x if name in shared else periodic(x, length) for name, x in pattern.items()}

    pattern = recurrence.make(dtype, without=recurrence.optional, edit=forget, B=1, T=PERIOD, H=1)
    (dy, dstate), ((y, state), gradients) = harness.expect(recurrence, inputs(short), edit=repeat)
    # Each further period adds as much to the gradient of a parameter as the first does.
    _, pull_back = recurrence.oracle(**harness.widen(inputs(short + PERIOD)))
    longer = pull_back(*harness.widen([periodic(dy, short + PERIOD), dstate]))
    gradients = {
        name: x + (time - short) / PERIOD * (longer[name] - x)
        if name in recurrence.parameters
        else x[:, source]
        for name, x in gradients.items()
    }
    actual = harness.run(recurrence, "cuda", inputs(time), [periodic(dy, time), dstate])
    harness.assert_results(recurrence, dtype, actual, ((y[:, source], state), gradients))


@small_and_large("shape", (2, 3 * PERIOD, 2, 64), (9, 65_536, 64, 64))
def test_cuda_offsets_pass_32_bits(recurrence, shape):
    """A tensor is 4.8 GB. The inputs and `dy` share two, so that all of it takes about 55 GB."""
    batch, time, heads, size = shape
    names = [name for name in recurrence.inputs if name not in recurrence.optional]
    rng = np.random.default_rng(0)
    x = (0.04 * rng.normal(size=(batch, PERIOD, heads, size))).astype(jnp.bfloat16)
    w = rng.uniform(-0.6, -0.3, x.shape).astype(jnp.bfloat16)

    if "C" in recurrence.sizes:
        x, w = (p.reshape(batch, PERIOD, -1) for p in (x, w))
    last_head = np.s_[-1:, -PERIOD:, -size if "C" in recurrence.sizes else -1 :]
    tokens = [name for name in names if name not in recurrence.parameters]

    def arguments_from(x, w):
        arguments = {name: {"log_decay": w, "beta": -w}.get(name, x) for name in names}
        if "q" in names:  # Along k, a normalised q has next to no gradient.
            arguments["q"] = x[..., ::-1]
        arguments |= {n: arguments[n][..., 0] for n in names if recurrence.inputs[n] == "BTH"}
        return arguments | {name: arguments[name][-1, 0] for name in recurrence.parameters}

    def repeated(numpy, p, count):
        return numpy.tile(p, (1, count, *[1] * (p.ndim - 2)))

    def last_tokens(x, w):
        x, w = jax.lax.optimization_barrier([repeated(jnp, p, time // PERIOD) for p in (x, w)])
        function = with_gradients(lambda arguments: bind(recurrence, "cuda")(arguments)[:1])
        (y,), gradients = function(arguments_from(x, w), [x])
        return y[last_head], {name: gradients[name][last_head] for name in tokens}

    y, gradients = harness.compile_for(last_tokens, x, w, targets=recurrence.targets)(x, w)
    x, w = (repeated(np, harness.widen(p[last_head]), 2) for p in (x, w))
    outputs, pull_back = recurrence.oracle(**arguments_from(x, w))
    expected = pull_back(x, np.zeros_like(outputs[1]))
    harness.assert_close(y, outputs[0][:, -PERIOD:], harness.BOUNDS["bfloat16"][0], "y")
    harness.assert_gradients("bfloat16", gradients, {n: expected[n][:, -PERIOD:] for n in tokens})


@pytest.mark.gpu
def test_cuda_inference_copies_no_operand(recurrence):
    arguments = recurrence.make("bfloat16", wide=recurrence is cases.kda, T=500, H=8, C=512)
    compiled = harness.compile_for(bind(recurrence, "cuda"), arguments)
    assert compiled.memory_analysis().temp_size_in_bytes < arguments["k"].nbytes / 2
