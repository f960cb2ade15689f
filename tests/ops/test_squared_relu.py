"""The channel mix's products with the activation inside, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from jax_rwkv._binding import extension
from jax_rwkv.nn import rwkv7
from jax_rwkv.ops.squared_relu import api, feed_forward
from ops.harness import BOUNDS, assert_close, compile_for, widen

TARGET = "jax_rwkv_squared_relu"
kernel = functools.partial(feed_forward, implementation="cuda")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    if not extension.has_hopper():
        pytest.skip("the kernel is for sm_90")
    monkeypatch.setattr(api, "FEWEST_ROWS", 1)
    monkeypatch.setattr(api, "FEWEST_HIDDEN_VALUES", 1)
    monkeypatch.setenv("EMULATOR_MULTIPROCESSORS", "4")  # So that a block takes several tiles.


def draw(rows, width, hidden, dtype="bfloat16", seed=0):
    """x, both matrices and a cotangent."""
    rng = np.random.default_rng(seed)
    shapes = (*rows, width), (width, hidden), (hidden, width), (*rows, width)
    scales = 1, width**-0.5, hidden**-0.5, 1
    return [
        (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
        for shape, scale in zip(shapes, scales, strict=True)
    ]


def oracle(*arguments):
    x, key, value, dy = (a.reshape(-1, a.shape[-1]) for a in widen(arguments))
    kept = np.maximum(x @ key, 0)
    dk = 2 * kept * (dy @ value.T)
    results = kept**2 @ value, dk @ key.T, x.T @ dk, (kept**2).T @ dy
    return [y.reshape(arguments[i].shape) for y, i in zip(results, (3, 0, 1, 2), strict=True)]


def with_gradients(x, key, value, dy):
    y, pull_back = jax.vjp(kernel, x, key, value)
    return y, *pull_back(dy)


def run(function, *arguments):
    return compile_for(function, *arguments, targets=[TARGET])(*arguments)


def assert_matches(actual, expected):
    for i, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, BOUNDS["bfloat16"][i > 0], f"result {i}")


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "dtype"),
    [
        pytest.param((3, 100), 72, 584, "bfloat16", marks=pytest.mark.sanitize),
        pytest.param((7,), 392, 40, "float16", marks=pytest.mark.sanitize),
        ((4400,), 8, 264, "bfloat16"),  # More than a band of tiles.
        pytest.param((2, 2049), 768, 3072, "bfloat16", marks=pytest.mark.gpu),
        pytest.param((1500,), 2560, 10240, "float16", marks=pytest.mark.gpu),
    ],
)
def test_values_and_gradients(rows, width, hidden, dtype):
    arguments = draw(rows, width, hidden, dtype)
    compiled = compile_for(with_gradients, *arguments, targets=[TARGET])
    first = compiled(*arguments)
    assert_matches(first, oracle(*arguments))
    jax.tree.map(np.testing.assert_array_equal, first, compiled(*arguments))


def test_a_nan_shows_in_its_row_alone():
    arguments = draw((5,), 16, 24)
    arguments[0][2, 3] = np.nan
    for rows in widen(run(with_gradients, *arguments))[:2]:
        np.testing.assert_array_equal(np.isnan(rows).mean(1), [0, 0, 1, 0, 0])


def test_vmap_forward_mode_and_second_derivatives():
    *primals, dy = draw((2, 20), 32, 64)
    tangents = draw((2, 20), 32, 64, seed=1)[:3]

    def transformed(*primals):
        mapped = jax.vmap(with_gradients, (0, None, None, 0))(*primals, dy)
        return mapped[:2], jax.jvp(lambda *p: with_gradients(*p, dy), primals, tuple(tangents))[1]

    mapped, changes = run(transformed, *primals)
    assert_matches(mapped, oracle(*primals, dy)[:2])
    up, down = (
        oracle(*(p + h * t for p, t in zip(widen(primals), widen(tangents), strict=True)), dy)
        for h in (1e-7, -1e-7)
    )
    for change, high, low in zip(changes, up, down, strict=True):
        assert_close(change, (high - low) / 2e-7, BOUNDS["bfloat16"][1], "a tangent")


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_each_device_of_a_mesh_takes_its_rows_and_columns():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    arguments, specs = draw((2, 5), 16, 48), (P("data"), P(None, "model"), P("model"), P("data"))
    placed = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in specs])
    compiled = compile_for(with_gradients, *placed, targets=[TARGET])
    assert "all-gather" not in compiled.as_text()
    assert_matches(compiled(*placed), oracle(*arguments))


def test_the_channel_mix_takes_it(monkeypatch):
    layer = rwkv7.ChannelMix(64, dtype=jnp.bfloat16, implementation="cuda", rngs=nnx.Rngs(0))
    x, key, value, dy = draw((1, 9), 64, 256)
    for parameter, weights in zip(
        (layer.key.kernel, layer.value.kernel, layer.x_k), (key, value, np.zeros(64)), strict=True
    ):
        parameter.set_value(jnp.asarray(weights, jnp.float32))
    assert_matches(run(lambda x: layer(x)[:1], x), oracle(x, key, value, dy)[:1])
    monkeypatch.setattr(extension, "has_hopper", lambda: False)
    assert TARGET not in jax.jit(lambda x: layer(x)).lower(x).as_text()
