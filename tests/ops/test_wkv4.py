"""The exponents of WKV-4, and the three parts of its state."""

import cases
import numpy as np
import pytest

from . import harness
from .harness import check

both_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
FLAGS = ("mask", "reset")


def check_sums(implementation, arguments):
    """Checks y with its gradients, and the sums that the final state stands for.

    With m in the hundreds, float32 cannot follow a weak decay in m, and p' and q' make up for it.
    """

    def drop_state(dy, dstate):
        dstate[:] = 0

    dtype = harness.dtype_of(arguments)
    cotangents, ((y, state), gradients) = harness.expect(cases.wkv4, arguments, edit=drop_state)
    (actual_y, actual_state), actual = harness.run(
        cases.wkv4, implementation, arguments, cotangents
    )
    harness.assert_close(actual_y, y, harness.BOUNDS[dtype][0], "y")
    harness.assert_gradients(dtype, actual, gradients)
    actual_state = harness.widen(actual_state)
    rescaled = actual_state[:, :2] * np.exp(actual_state[:, 2:] - state[:, 2:])
    harness.assert_close(rescaled, state[:, :2], harness.BOUNDS[dtype][0], "p and q")


@both_dtypes
@pytest.mark.parametrize(("mean", "deviation"), [(300, 2), (-300, 2), (0, 80)])
def test_keys_in_the_hundreds(implementation, dtype, mean, deviation):
    def edit(arguments):
        arguments["k"] = mean + deviation / 2 * arguments["k"]
        arguments["state"][:, 2] += mean

    check_sums(implementation, cases.wkv4.make(dtype, edit=edit))


def test_a_weak_decay_is_not_rounded_away_beside_large_keys(implementation):
    def edit(arguments):
        arguments["log_decay"][:] = -np.geomspace(1e-5, 1e-3, arguments["log_decay"].size)
        arguments["k"] += 290
        arguments["state"][:, 2] = 300  # Its float32 neighbours are 3e-5 away.

    check_sums(implementation, cases.wkv4.make(edit=edit, without=FLAGS, B=1, T=4096, C=16))


@pytest.mark.parametrize("part", range(3), ids=["p", "q", "m"])
def test_each_part_of_the_state_has_its_own_gradient(implementation, part):
    def one_part(dy, dstate):
        dy[:], dstate[:, np.arange(3) != part] = 0, 0

    def reach_the_entry(arguments):
        arguments["reset"][:2] = False
        arguments["state"][:, 2] += 5

    arguments = cases.wkv4.make(edit=reach_the_entry)
    cotangents, expected = harness.expect(cases.wkv4, arguments, edit=one_part)
    outputs, gradients = harness.run(cases.wkv4, implementation, arguments, cotangents)
    harness.assert_gradients("float32", gradients, expected[1])
    harness.assert_close(outputs[1][:, part], expected[0][1][:, part], 1e-4, "state")


def test_a_tie_for_the_exponent_splits_its_gradient_evenly(implementation):
    def edit(arguments):
        arguments["mask"][:], arguments["reset"][:] = True, False
        arguments["log_decay"][:] = -0.125
        arguments["k"][:, 100], arguments["k"][:, 120] = 32.5, 30

    check(cases.wkv4, implementation, cases.wkv4.make(edit=edit))


def test_the_empty_state_is_the_official_one(implementation):
    arguments = cases.wkv4.make()
    arguments["mask"][0] = False
    arguments["state"][:] = np.array([[0], [0], [-1e38]])
    (y, _), _ = check(cases.wkv4, implementation, arguments)
    empty = arguments.pop("state")
    y_from_none, state = harness.run(cases.wkv4, implementation, arguments)
    harness.assert_close(y_from_none, harness.widen(y), 1e-6, "y")
    np.testing.assert_array_equal(state[0], empty[0])
