"""Decoding out of a pool of states."""

import jax
import numpy as np
from selection import on_own_handlers

from . import harness

pytestmark = on_own_handlers


def test_only_the_named_slots_change(pooled, implementation):
    arguments = pooled.make("bfloat16", B=2, P=5)
    arguments["slots"][:], arguments["reset"][:] = [-1, 3], True
    arguments["state"][3] = np.nan
    for name, axes in pooled.inputs.items():
        if axes.startswith(("BH", "BC")):
            arguments[name][0] = np.nan
    (y, pool), _ = harness.check(pooled, implementation, arguments)
    np.testing.assert_array_equal(harness.widen(y)[0], 0)
    np.testing.assert_array_equal(pool[[0, 1, 2, 4]], arguments["state"][[0, 1, 2, 4]])
    assert np.isfinite(pool[3]).all()


def test_numpy_slots_beyond_int32_are_idle(pooled, implementation):
    arguments = pooled.make(B=2, P=5) | {"slots": np.array([2**32 + 1, 3])}
    actual = harness.bind(pooled, implementation)(arguments)
    harness.assert_outputs(pooled, "float32", actual, pooled.oracle(**harness.widen(arguments))[0])


def test_a_decode_loop_updates_a_donated_pool_in_place(pooled, implementation):
    sizes = {"B": 2, "H": 1, "P": 256 if "C" in pooled.sizes else 64}
    pool = pooled.make(**sizes)["state"]
    steps = [pooled.make(without=["state"], seed=seed, **sizes) for seed in range(100)]
    tokens = jax.tree.map(lambda *xs: np.stack(xs), *steps)

    def decode(pool, tokens):
        step = harness.bind(pooled, implementation)
        return jax.lax.scan(lambda pool, token: step(token | {"state": pool})[::-1], pool, tokens)

    targets = harness.targets_of(pooled, implementation)
    compiled = harness.compile_for(decode, pool, tokens, targets=targets, donate=0)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 4

    expected_pool, expected_y = harness.widen(pool), []
    for token in steps:
        (y, expected_pool), _ = pooled.oracle(**harness.widen(token), state=expected_pool)
        expected_y.append(y)
    actual = compiled(jax.numpy.array(pool), tokens)[::-1]
    harness.assert_outputs(pooled, "float32", actual, (np.stack(expected_y), expected_pool))
