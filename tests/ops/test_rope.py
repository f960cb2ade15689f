"""Rotary embedding: its options, far positions and nntrainer's cases."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rwkv import rope

from . import harness
from .harness import check, implementations

pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pairings
def test_a_quarter_turn_moves_each_channel_to_its_partner(implementation, interleaved):
    # With this base, the second of two pairs turns by pi / 2 a position.
    x = np.array([0, 0, 3, 4] if interleaved else [0, 3, 0, 4], np.float32).reshape(1, 1, 1, 4)
    options = {"base": (2 / np.pi) ** 2, "interleaved": interleaved}
    y = rope(x, np.array([1]), **options, implementation=implementation)
    np.testing.assert_allclose(y.ravel(), [0, 0, -4, 3] if interleaved else [0, -4, 0, 3], 1e-6)


@pytest.mark.sanitize
@pairings
@pytest.mark.parametrize(
    ("dtype", "size", "rotary_dim"), [("bfloat16", 128, 32), ("float32", 24, 24), ("float16", 9, 6)]
)
def test_pairings_and_partial_rotation(implementation, interleaved, dtype, size, rotary_dim):
    op = cases.rope.with_options(base=500.0, rotary_dim=rotary_dim, interleaved=interleaved)
    arguments = op.make(dtype, N=size)
    (y,), _ = check(op, implementation, arguments)
    np.testing.assert_array_equal(y[..., rotary_dim:], arguments["x"][..., rotary_dim:])


@pairings
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_far_positions(implementation, interleaved, dtype):
    op = cases.rope.with_options(interleaved=interleaved)
    positions = [257, 4095, 131_071]
    bound = harness.BOUNDS[dtype][0]
    if implementation == "reference":
        bound = max(bound, 2e-3)
    else:
        positions += [-131_071, 2**24 + 1, 2**31 - 1]
    arguments = op.make(dtype, T=len(positions), N=128) | {"positions": np.int32(positions)}
    (y,), (expected,) = (
        harness.run(op, implementation, arguments),
        op.oracle(**harness.widen(arguments))[0],
    )
    for time, position in enumerate(positions):
        harness.assert_close(y[:, time], expected[:, time], bound, f"position {position}")


@pytest.mark.parametrize(
    ("shape", "head_size", "start", "max_timestep"),
    [((1, 1, 4, 4), 2, 4, 4), ((4, 4, 8, 8), 2, 2, 4), ((4, 4, 8, 8), 4, 4, 8)],
)
def test_nntrainer_cases(implementation, shape, head_size, start, max_timestep):
    batch, channels, time, width = shape
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    positions = np.minimum(start + np.arange(time), max(start, max_timestep - 1))
    heads = x.reshape(batch * channels, time, width // head_size, head_size)
    y = rope(heads, positions, implementation=implementation).reshape(shape)

    expected, half = np.zeros(shape), head_size // 2
    for t, w in np.ndindex(time, width):
        position = start + t if start + t < max_timestep else max(start, max_timestep - 1)
        angle = position * 10000 ** (-2 * (w % half) / head_size)
        partner = -x[..., t, w + half] if w % head_size < half else x[..., t, w - half]
        expected[..., t, w] = x[..., t, w] * np.cos(angle) + partner * np.sin(angle)
    harness.assert_close(y, expected, 1e-6, "y")


@implementations("xla")
def test_int64_positions_are_not_narrowed(implementation):
    with jax.enable_x64():
        x, positions = cases.rope.make(T=2)["x"], jnp.array([3, 2**32 + 5])
        (expected,), _ = cases.rope.oracle(harness.widen(x), np.asarray(positions))
        harness.assert_close(rope(x, positions, implementation="xla"), expected, 1e-4, "y")
        with pytest.raises(ValueError, match="positions that fit int32; got int64"):
            rope(x, positions, implementation="cuda")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {},
            ValueError,
            "rotary_dim, which is N by default, must be even and at most N = 5; got 5",
        ),
        ({"rotary_dim": 6}, ValueError, "at most N = 5; got 6"),
        ({"rotary_dim": 2.0}, TypeError, "rotary_dim must be a Python int; got float"),
        ({"base": 0}, ValueError, "base must be finite and above 0; got 0"),
        ({"positions": np.array([0, 2**31])}, ValueError, "positions must fit int32"),
        ({"positions": np.zeros(2, np.float32)}, TypeError, "must be integers; got float32"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=f"^rope: .*{message}"):
        rope(np.zeros((1, 2, 1, 5), np.float32), **options)
