"""Sizes past CUDA's grid limits and 32-bit offsets.

The inputs repeat a small pattern, laid out on the device, so that the oracle need only run on the
pattern. Each test also has a small size, which checks the test itself where there is no GPU.
"""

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

    def worst_errors(arguments, cotangents, expected):
        def spread(x):
            return x[jnp.arange(rows) % 7]

        def worst(actual, pattern):
            squares = jnp.square(actual.astype(jnp.float32) - spread(pattern))
            by_row = jnp.pad(squares.reshape(rows, -1).sum(-1), (0, -rows % 7))
            errors = jnp.sqrt(by_row.reshape(-1, 7).sum(-1) / jnp.square(pattern).sum())
            return jnp.nan_to_num(errors, nan=jnp.inf).max()

        actual = with_gradients(bind(op, "cuda"))(*jax.tree.map(spread, (arguments, cotangents)))
        return jax.tree.map(worst, actual, expected)

    inputs = (arguments, cotangents, jax.tree.map(np.float32, expected))
    outputs, gradients = harness.compile_for(worst_errors, *inputs, targets=op.targets)(*inputs)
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

    pattern = recurrence.make(dtype, without=recurrence.optional, B=1, T=PERIOD, H=1)
    arguments = {name: periodic(x, short) for name, x in pattern.items()}
    (dy, dstate), ((y, state), gradients) = harness.expect(recurrence, arguments, edit=repeat)
    arguments = {name: periodic(x, time) for name, x in pattern.items()}
    actual = harness.run(recurrence, "cuda", arguments, [periodic(dy, time), dstate])
    expected = (y[:, source], state), {name: x[:, source] for name, x in gradients.items()}
    harness.assert_results(recurrence, dtype, actual, expected)


@small_and_large("shape", (2, 3 * PERIOD, 2, 64), (9, 65_536, 64, 64))
def test_cuda_offsets_pass_32_bits(recurrence, shape):
    """A tensor is 4.8 GB. The inputs and `dy` share two, so that all of it takes about 55 GB."""
    batch, time, heads, size = shape
    names = [name for name in recurrence.inputs if name not in recurrence.optional]
    rng = np.random.default_rng(0)
    x = (0.04 * rng.normal(size=(batch, PERIOD, heads, size))).astype(jnp.bfloat16)
    w = rng.uniform(-0.6, -0.3, x.shape).astype(jnp.bfloat16)

    def last_tokens(x, w):
        x, w = jax.lax.optimization_barrier(
            [jnp.tile(p, (1, time // PERIOD, 1, 1)) for p in (x, w)]
        )
        arguments = {name: w if name == "log_decay" else x for name in names}
        function = with_gradients(lambda arguments: bind(recurrence, "cuda")(arguments)[:1])
        return jax.tree.map(lambda t: t[-1:, -PERIOD:, -1:], function(arguments, [x]))

    (y,), gradients = harness.compile_for(last_tokens, x, w, targets=recurrence.targets)(x, w)
    x, w = (np.tile(harness.widen(p[-1:, :, -1:]), (1, 2, 1, 1)) for p in (x, w))
    outputs, pull_back = recurrence.oracle(**{n: w if n == "log_decay" else x for n in names})
    expected = {n: g[:, -PERIOD:] for n, g in pull_back(x, np.zeros_like(outputs[1])).items()}
    harness.assert_close(y, outputs[0][:, -PERIOD:], harness.BOUNDS["bfloat16"][0], "y")
    harness.assert_gradients("bfloat16", gradients, expected)


@pytest.mark.gpu
def test_cuda_inference_copies_no_operand(recurrence):
    arguments = recurrence.make("bfloat16", T=500, H=8)
    compiled = harness.compile_for(bind(recurrence, "cuda"), arguments)
    assert compiled.memory_analysis().temp_size_in_bytes < arguments["k"].nbytes / 2
