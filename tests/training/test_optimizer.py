"""The official recipe, against loops in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import training
from jax_rwkv.models import RWKV, Config

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_schedule_warms_up_then_falls_to_a_tenth():
    rates = [training.schedule(1.0, steps=11, warmup_steps=4)(step) for step in (0, 4, 7, 10)]
    np.testing.assert_allclose(rates, [0.2, 1, 0.55, 0.1], rtol=1e-6)
    assert training.schedule(1.0, steps=1, warmup_steps=0)(0) == 1


@pytest.mark.parametrize(
    ("version", "multipliers", "also_decayed"),
    [
        (7, {"w0": 2}, ["att.tuned_state"]),
        (6, {"time_decay": 2}, ["att.time_state", "att.gate.kernel", "ffn.receptance.kernel"]),
        (4, {"time_decay": 2, "time_first": 3}, ["att.tuned_state", "ffn.receptance.kernel"]),
    ],
)
def test_the_optimiser_follows_a_float64_loop(version, multipliers, also_decayed):
    sizes = {} if version == 4 else {"head_size": 4}
    config = Config(version=version, vocab_size=8, num_layers=1, width=8, **sizes)
    model = nnx.eval_shape(lambda: RWKV(config, rngs=nnx.Rngs(0)))
    training.add_tuned_state(model)
    rng = np.random.default_rng(0)

    def draw(scale):
        shapes = nnx.state(model, nnx.Param)
        return jax.tree.map(lambda p: scale * rng.standard_normal(p.shape, np.float32), shapes)

    def by_name(state):
        flat = nnx.to_flat_state(state)
        return {".".join(map(str, path)): np.asarray(p[...], np.float64) for path, p in flat}

    recipe, parameters = training.optimizer(0.01), draw(1)
    moments, update, expected = recipe.init(parameters), jax.jit(recipe.update), by_name(parameters)
    decayed = {"emb.embedding", "head.kernel"} | {
        f"blocks.0.{name}.kernel"
        for name in ("att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value")
    }
    decayed |= {f"blocks.0.{name}" for name in also_decayed}
    m, v = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for t, scale in enumerate([1e-10, 10, 1e-3], start=1):  # Below the usual eps; clipped; plain.
        gradients = draw(scale)
        updates, moments = update(gradients, moments, parameters)
        parameters = jax.tree.map(np.add, parameters, updates)
        norm = np.sqrt(sum(np.sum(g**2) for g in by_name(gradients).values()))
        for name, g in by_name(gradients).items():
            m[name] = 0.9 * m[name] + 0.1 * g / max(norm, 1)
            v[name] = 0.99 * v[name] + 0.01 * (g / max(norm, 1)) ** 2
            adam = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.99**t)) + 1e-18)
            rate = 0.01 * multipliers.get(name.removeprefix("blocks.0.att."), 1)
            expected[name] -= rate * (adam + 0.1 * expected[name] * (name in decayed))
    for name, actual in by_name(parameters).items():
        np.testing.assert_allclose(actual, expected[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_updates_too_small_for_16_bits_add_up(dtype):
    layer = nnx.Linear(2, 2, param_dtype=dtype, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, training.optimizer(1e-4), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, jax.tree.map(jnp.ones_like, nnx.state(layer)))

    for _ in range(200):  # Under a constant gradient, each of Adam's steps is the rate.
        step(layer, optimizer)
    np.testing.assert_array_equal(layer.bias[...], np.full(2, 1 - 200e-4, dtype), strict=True)
