"""The Flax hyper-connection: its formula, its starting point, and that it trains."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stateless_oracles as oracles
from flax import nnx
from ops.harness import assert_close, widen

from jax_rwkv.nn import HyperConnection, merge_streams, widen_streams


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_it_follows_the_paper(implementation):
    def layer(x, gain):
        return gain * jnp.tanh(x), "a state"

    block = HyperConnection(layer, 8, 3, implementation=implementation, rngs=nnx.Rngs(0))
    block.scales[...], block.bias[...] = jnp.array([0.5, 1.0, 2.0]), jnp.asarray(normal(15))
    x = normal(2, 5, 3, 8)
    actual, state = block(x, gain=2.0)

    x, projection, bias = widen((x, block.projection[...], block.bias[...]))
    raw = oracles.rmsnorm(x.reshape(2, 5, 24))[0][0] @ projection
    pre, post = 0.5 * raw[..., :3] + bias[:3], raw[..., 3:6] + bias[3:6]
    (y, h_post, h_res), _ = oracles.pre_op(x, pre, post, 2 * raw[..., 6:] + bias[6:])
    assert_close(actual, oracles.post_op(2 * np.tanh(y), x, h_post, h_res)[0][0], 1e-4, "x")
    assert state == "a state"


@pytest.mark.parametrize("streams", [1, 4])
def test_it_starts_as_a_residual_connection(streams):
    x = normal(5, 16).astype(jnp.bfloat16)
    out = HyperConnection(jnp.tanh, 16, streams, rngs=nnx.Rngs(0))(widen_streams(x, streams))
    assert out.dtype == jnp.bfloat16
    assert_close(merge_streams(out), streams * (widen(x) + np.tanh(widen(x))), 2e-2, "x")


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_it_trains(implementation):
    rngs = nnx.Rngs(0)

    def block():
        layer = nnx.Sequential(
            nnx.Linear(8, 32, rngs=rngs), jax.nn.gelu, nnx.Linear(32, 8, rngs=rngs)
        )
        return HyperConnection(layer, 8, 2, num_iters=5, implementation=implementation, rngs=rngs)

    graph, start = nnx.split(nnx.Sequential(block(), block()))
    x = normal(16, 8)
    target, optimizer = np.sin(x @ normal(8, 8, seed=1) / 2), optax.adam(1e-2)

    def loss(parameters):
        y = merge_streams(nnx.merge(graph, parameters)(widen_streams(x, 2)))
        return jnp.mean(jnp.square(y - target))

    def step(carry, _):
        value, gradients = jax.value_and_grad(loss)(carry[0])
        updates, moments = optimizer.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), value

    (end, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), length=60)
    assert losses[-1] < losses[0] / 50
    for before, after in zip(jax.tree.leaves(start), jax.tree.leaves(end), strict=True):
        assert np.abs(after - before).max() > 1e-2


def test_input_that_was_not_widened():
    with pytest.raises(ValueError, match=r"x must be \[..., 4, 8\]; got \(2, 8\).*widen_streams"):
        HyperConnection(jnp.tanh, 8, rngs=nnx.Rngs(0))(normal(2, 8))
