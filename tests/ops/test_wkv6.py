"""What RWKV-6's unbounded decay, and other libraries' tests, ask of WKV-6."""

import cases
import numpy as np
import pytest

from . import harness
from .harness import check, implementations

FLAGS = ("mask", "reset")


def check_raw_decay(implementation, arguments):
    """For log_decay = -exp(w), the gradient of w is that of log_decay times log_decay."""
    _, gradients = check(cases.wkv6, implementation, arguments)
    _, (_, expected) = harness.expect(cases.wkv6, arguments)
    log_decay = harness.widen(arguments["log_decay"])
    actual, expected = (harness.widen(x["log_decay"]) * log_decay for x in (gradients, expected))
    bound = harness.BOUNDS[harness.dtype_of(arguments)][1]
    harness.assert_close(actual, expected, bound, "gradient of w")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("mean", "deviation"), [(-2, 2), (0, 4), (1, 0.5)])
def test_the_gradient_of_the_raw_decay(implementation, dtype, mean, deviation):
    arguments = cases.wkv6.make(dtype)
    raw = np.random.default_rng(2).normal(mean, deviation, arguments["log_decay"].shape)
    arguments["log_decay"][:] = -np.exp(raw)
    check_raw_decay(implementation, arguments)


@implementations("cuda", "xla")
def test_a_long_sequence_with_a_wide_range_of_decay(implementation):
    arguments = cases.wkv6.make("bfloat16", without=FLAGS, B=1, T=4096, H=1)
    raw = np.random.default_rng(2).uniform(-8, 3, arguments["log_decay"].shape)
    arguments["log_decay"][:] = -np.exp(raw)
    check_raw_decay(implementation, arguments)


@implementations("cuda")
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (32, 1), (32, 4), (128, 4)])
def test_the_float32_shapes_of_llama_cpp(implementation, tokens, sequences):
    arguments = cases.wkv6.make(without=FLAGS, B=sequences, T=tokens, H=32, N=64)
    expected, _ = cases.wkv6.oracle(**harness.widen(arguments))
    actual = harness.run(cases.wkv6, implementation, arguments)
    harness.assert_outputs(cases.wkv6, "float32", actual, expected)
