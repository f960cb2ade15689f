"""The kernels choose their schedule from the shape and the card. Every choice must be right."""

import jax
import numpy as np
import pytest
from selection import unsampled_ops_only

from . import harness

pytestmark = [harness.implementations("cuda"), unsampled_ops_only]


def weaken_decay(arguments):
    """Lets a state last through several segments, with few resets."""
    arguments["log_decay"] = arguments["log_decay"] / 300
    arguments["reset"][:] = False
    arguments["reset"][-1, 500] = arguments["mask"][-1, 500] = True


# The limits of sm_86, sm_89 and sm_120, and of sm_80. The emulator refuses a launch over them.
@pytest.mark.parametrize("shared_kib", [99, 163])
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_cards_with_less_shared_memory(
    recurrence, implementation, dtype, size, shared_kib, monkeypatch
):
    if jax.default_backend() != "cpu":
        pytest.skip("only the emulator can pose as another card")
    monkeypatch.setenv("EMULATOR_SHARED_KIB", str(shared_kib))
    arguments = recurrence.make(dtype, wide=True, B=1, T=200, H=1, N=size)
    harness.check(recurrence, implementation, arguments)


@pytest.mark.sanitize
def test_time_is_split_between_few_heads(recurrence, implementation):
    arguments = recurrence.make("bfloat16", edit=weaken_decay, B=2, T=1281, H=1)
    harness.check(recurrence, implementation, arguments)


def test_time_is_split_for_large_heads(recurrence, implementation):
    arguments = recurrence.make("bfloat16", wide=True, edit=weaken_decay, B=1, T=2250, H=1, N=128)
    harness.check(recurrence, implementation, arguments)


def test_segments_carry_neither_nan_past_a_reset_nor_change_past_padding(
    recurrence, implementation
):
    arguments = recurrence.make("bfloat16", edit=weaken_decay, B=2, T=1281, H=1)
    arguments["mask"][0], arguments["mask"][1, :500] = False, False
    arguments["state"][1] = np.nan
    (_, state), _ = harness.check(recurrence, implementation, arguments)
    np.testing.assert_array_equal(state[0], arguments["state"][0])
