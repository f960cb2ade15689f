"""`training.loss`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import checkpoint, quantize, training
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import QuantizedLinear
from training.bigram import Bigram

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


def test_the_loss_of_packed_rows_is_that_of_the_official_logits(reference_dir):
    model = checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", jnp.float32)
    expected = np.load(reference_dir / "random-v4.npz")
    text, logits = expected["tokens"], expected["logits"].astype(np.float64)
    # With the text's first token renamed to 0, each of its prefixes is a document.
    names = np.arange(256)
    names[[0, text[0]]] = text[0], 0
    model.emb.embedding[...] = model.emb.embedding[...][names]
    model.head.kernel[...] = model.head.kernel[...][:, names]
    places = np.array([[*range(9), *range(3), *range(11)], [*range(14), *[-1] * 9]])
    losses = [
        np.log(np.exp(logits[before]).sum()) - logits[before, text[after]]
        for row in places
        for before, after in itertools.pairwise(row)
        if after >= 0
    ]
    loss = jax.jit(training.loss)(model, np.where(places < 0, -1, names[text[places]]))
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_the_loss_takes_ids_in_a_dtype_narrower_than_the_vocabulary():
    config = Config(version=4, vocab_size=600, num_layers=1, width=8)
    model = RWKV(config, implementation="reference", rngs=nnx.Rngs(0))
    tokens = np.array([[3, 200, 7, 255, 9]], np.uint8)
    logits = np.asarray(jax.jit(lambda model: model(tokens[:, :-1])[0])(model)[0], np.float64)
    losses = np.log(np.exp(logits).sum(-1)) - logits[range(4), tokens[0, 1:]]
    assert jax.jit(training.loss)(model, tokens) == pytest.approx(losses.mean(), rel=1e-5)


def test_the_loss_never_holds_all_the_logits():
    config = Config(version=4, vocab_size=65536, num_layers=1, width=8)
    model = nnx.eval_shape(lambda: RWKV(config, implementation="reference", rngs=nnx.Rngs(0)))
    tokens = jax.ShapeDtypeStruct((16, 4097), jnp.int32)
    compiled = jax.jit(jax.grad(training.loss)).lower(model, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 4096 * 65536 * 4 / 3


def test_a_label_mask_among_the_tokens_gives_no_number():
    tokens = np.array([[1, 2, 3, -1], [-100, -100, 5, 6]])
    with pytest.raises(ValueError, match=r"tokens\[1, 1\] is -100, .* 0 in `weights`"):
        training.loss(Bigram(), tokens)
    assert np.isnan(jax.jit(training.loss)(Bigram(), tokens))
