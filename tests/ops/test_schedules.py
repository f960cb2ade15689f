"""The kernels choose their schedule from the shape and the card. Every choice must be right."""

import cases
import jax
import numpy as np
import pytest
from selection import sample

from . import harness

pytestmark = [harness.implementations("cuda"), sample(op=(cases.gated_deltanet, cases.kda))]

delta_rules = pytest.mark.parametrize("op", [cases.gated_deltanet, cases.kda], ids=lambda x: x.name)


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
    arguments = recurrence.make(
        dtype, wide=True, B=1, T=200 if not recurrence.sampled else 70, H=1, R=1, N=size
    )
    harness.check(recurrence, implementation, arguments)


@pytest.mark.sanitize
def test_time_is_split_between_few_heads(recurrence, implementation):
    arguments = recurrence.make("bfloat16", edit=weaken_decay, B=2, T=1281, H=1)
    harness.check(recurrence, implementation, arguments)


@pytest.mark.parametrize(("size", "time"), [(32, 800), (128, 2250)])
def test_time_is_split_for_other_head_sizes(recurrence, implementation, size, time):
    sizes = {"B": 1, "T": time, "H": 1, "R": 1, "N": size}
    arguments = recurrence.make("bfloat16", wide=True, edit=weaken_decay, **sizes)
    harness.check(recurrence, implementation, arguments)


def test_segments_carry_neither_nan_past_a_reset_nor_change_past_padding(
    recurrence, implementation
):
    arguments = recurrence.make("bfloat16", edit=weaken_decay, B=2, T=1281, H=1)
    arguments["mask"][0], arguments["mask"][1, :500] = False, False
    arguments["state"][1] = np.nan
    (_, state), _ = harness.check(recurrence, implementation, arguments)
    np.testing.assert_array_equal(state[0], arguments["state"][0])


@delta_rules
def test_a_segment_may_forget_its_entry_in_some_rows(op, implementation):
    arguments = op.make("bfloat16", wide=True, edit=weaken_decay, B=2, T=1281, H=1, R=1)
    arguments["log_decay"][0] = -1
    harness.check(op, implementation, arguments)


def forgetful_row(op):
    """The kernels guess each segment's entry state from the 128 tokens before it."""
    arguments = op.make("bfloat16", wide=True, B=2, T=1281, H=1, R=1)
    arguments["log_decay"][:], arguments["reset"][:], arguments["mask"][:] = -0.15, False, True
    return arguments


def test_a_segment_starts_from_its_last_reset(implementation):
    op = cases.gated_deltanet
    arguments = forgetful_row(op)
    arguments["log_decay"] /= 100
    arguments["reset"][:, 70::150] = True
    harness.check(op, implementation, arguments)


@pytest.mark.sanitize
@delta_rules
def test_nan_outlasts_any_decay_across_segments(op, implementation):
    def edit(dy, _):
        dy[1, -10, 0, 3] = np.nan

    arguments = forgetful_row(op)
    arguments["v"][0, 10, 0, 3] = np.nan
    cotangents, (outputs, gradients) = harness.expect(op, arguments, edit=edit)
    (y, state), actual = harness.run(op, implementation, arguments, cotangents)
    harness.assert_outputs(op, "bfloat16", (y[:, 16:], state), (outputs[0][:, 16:], outputs[1]))
    harness.assert_close(actual["v"][:, :-32], gradients["v"][:, :-32], 8e-3, "gradient of v")


def test_what_has_almost_decayed_still_counts_beside_nothing(implementation):
    def edit(dy, dfinal):
        dy[:, 500:] = dy[:, :450] = dfinal[:] = 0

    op = cases.kda
    arguments = forgetful_row(op)
    arguments["v"][:, 150:] = 0
    cotangents, (outputs, gradients) = harness.expect(op, arguments, edit=edit)
    (y, _), actual = harness.run(op, implementation, arguments, cotangents)
    harness.assert_close(y[:, 320:], outputs[0][:, 320:], 6e-3, "y")
    harness.assert_close(actual["v"][:, :320], gradients["v"][:, :320], 8e-3, "gradient of v")
