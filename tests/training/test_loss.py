"""training.loss's arguments, on each kind of head."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import quantize, training
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import QuantizedLinear

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("head", ["plain", "8 bits", "biased"])
def test_weights_resets_and_the_penalty(head):
    config = Config(version=4, vocab_size=24, num_layers=1, width=8)
    model, rng = (
        RWKV(config, implementation="reference", rngs=nnx.Rngs(0)),
        np.random.default_rng(0),
    )
    model.blocks[0].att.output.kernel[...] = rng.normal(size=(8, 8)).astype(np.float32)
    if head == "8 bits":
        model.head = QuantizedLinear(quantize(model.head.kernel[...]), model.head, None)
    elif head == "biased":
        model.head = nnx.Linear(8, 24, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(1))
    tokens, weights = rng.integers(0, 24, (2, 7)), rng.uniform(size=(2, 6))
    reset = rng.uniform(size=(2, 6)) < 0.4

    def with_bias(bias):
        copy = nnx.clone(model)
        copy.ln_out.bias = nnx.Param(bias)
        return copy

    def loss(bias):
        options = {"weights": weights, "max_logit_penalty": 0.3, "reset": reset}
        return training.loss(with_bias(bias), tokens, **options)

    bias = model.ln_out.bias[...]
    logits, pull_back = jax.vjp(
        jax.jit(lambda bias: with_bias(bias)(tokens[:, :-1], reset=reset)[0]), bias
    )
    logits, shares = np.asarray(logits, np.float64), weights[..., None] / weights.sum()
    log_chances = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    is_target, is_largest = np.eye(24)[tokens[:, 1:]], np.eye(24)[logits.argmax(-1)]
    slopes = shares * (np.exp(log_chances) - is_target + 0.3 * logits * is_largest)
    value, gradient = jax.jit(jax.value_and_grad(loss))(bias)
    assert float(value) == pytest.approx(-(shares * is_target * log_chances).sum(), rel=1e-5)
    np.testing.assert_allclose(gradient, pull_back(slopes.astype(np.float32))[0], atol=1e-5)
    with pytest.raises(ValueError, match=r"weights must be \[B, T\] = \(2, 6\)"):
        training.loss(model, tokens, weights=np.ones((2, 7)))
