"""The trainer's step with the recipe, against AdamW written out in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_rwkv.models import RWKV, Config
from jax_rwkv.training import Trainer, loss, optimizer
from training.bigram import VOCAB_SIZE, Bigram

pytestmark = pytest.mark.usefixtures("quick_compilation")


class Layer(nnx.Module):
    def __init__(self, rng, width):
        self.w0, self.scale, self.kernel = (
            nnx.Param(rng.normal(size=shape).astype(np.float32))
            for shape in (width, width, (width, width))
        )


class Deep(Bigram):
    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        self.layers = nnx.List(Layer(rng, self.table.shape[1]) for _ in range(11))

    def features(self, *arguments, **options):
        x, state = super().features(*arguments, **options)
        for layer in self.layers:
            x += 0.1 * jax.nn.tanh(x @ layer.kernel[...] + layer.w0[...]) * layer.scale[...]
        return x, state


def by_path(model):
    return {
        path: np.asarray(x[...], np.float64)
        for path, x in nnx.to_flat_state(nnx.state(model, nnx.Param))
    }


def test_each_parameter_keeps_its_own_moments_rate_and_decay():
    rate, decay = 0.01, 0.5
    trainer, gradient_of = (
        Trainer(Deep(), optimizer(rate, weight_decay=decay)),
        nnx.jit(nnx.grad(loss)),
    )
    expected = by_path(Deep())
    first, second = (dict.fromkeys(expected, 0.0) for _ in range(2))
    for step in (1, 2):
        tokens = np.random.default_rng(step).integers(1, VOCAB_SIZE, size=(4, 9))
        gradients = by_path(gradient_of(trainer.model(), tokens))
        norm = np.sqrt(sum((x**2).sum() for x in gradients.values()))
        for path, gradient in gradients.items():
            first[path] = 0.9 * first[path] + 0.1 * gradient / max(norm, 1)
            second[path] = 0.99 * second[path] + 0.01 * (gradient / max(norm, 1)) ** 2
            change = (
                first[path] / (1 - 0.9**step) / (np.sqrt(second[path] / (1 - 0.99**step)) + 1e-18)
            )
            change += decay * expected[path] * ("kernel" in path)
            expected[path] -= rate * change * (2 if "w0" in path else 1)
        trainer.step(tokens)
        assert float(trainer.gradient_norm) == pytest.approx(norm, 1e-5)
    for path, actual in by_path(trainer.model()).items():
        np.testing.assert_allclose(actual, expected[path], atol=1e-5, err_msg=str(path))


def test_matrices_in_halves_learn_as_whole_ones_do_and_lose_no_bit():
    def trainer(recipe):
        config = Config(version=4, vocab_size=VOCAB_SIZE, num_layers=1, width=8)
        model = RWKV(config, dtype=jnp.bfloat16, implementation="cuda", rngs=nnx.Rngs(0))
        model.ln0.scale.set_value(model.ln0.scale[...].astype(jnp.bfloat16))  # With a remainder.
        return Trainer(model, recipe)

    def after_steps(trainer, between=lambda: None):
        for _ in range(3):
            trainer.step(tokens)
            between()
        return jax.tree.map(np.array, trainer.learned)

    tokens = np.random.default_rng(0).integers(1, VOCAB_SIZE, size=(4, 9))
    # Each step is far too small to move a bfloat16.
    recipe = optimizer(optax.linear_schedule(1e-5, 2e-5, 3))
    fused = trainer(recipe)
    assert "jax_rwkv_adamw" in fused.compile(tokens).as_text()
    start = jax.tree.map(np.array, fused.learned)
    actual = after_steps(fused)
    expected = after_steps(trainer(optax.GradientTransformation(*recipe)))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for before, x, y in zip(*map(jax.tree.leaves, (start, actual, expected)), strict=True):
        assert x.dtype == y.dtype
        change, wanted = (z.astype(np.float64) - before.astype(np.float64) for z in (x, y))
        assert np.linalg.norm(change - wanted) <= 0.02 * np.linalg.norm(wanted)
    assert (actual["parameters"]["head"]["kernel"] != start["parameters"]["head"]["kernel"]).all()

    fused.learned = jax.tree.map(jnp.array, start)
    jax.tree.map(np.testing.assert_array_equal, after_steps(fused, fused.model), actual)
