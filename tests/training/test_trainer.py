"""`Trainer`, on a network small enough for a float64 loop."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from samples import cube

from jax_rwkv.training import Batch, Trainer, optimizer
from training.bigram import VOCAB_SIZE, Bigram, loss_and_gradients

pytestmark = pytest.mark.usefixtures("quick_compilation")

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(7, 6))
WEIGHTS = np.random.default_rng(1).uniform(size=(7, 5)) * np.arange(7)[:, None]


def matrices(network):
    return [np.asarray(x[...], np.float64) for x in (network.table, network.head.kernel)]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_steps_follow_a_float64_loop_however_the_batch_is_split(kind, accumulate):
    if kind and jax.default_backend() != "cpu":
        pytest.skip("uses 8 host devices")
    network, mesh = Bigram(), kind and cube(kind)
    table, kernel = matrices(network)
    with jax.set_mesh(mesh) if mesh and accumulate > 1 else contextlib.nullcontext():
        trainer = Trainer(
            network, optax.sgd(0.5), mesh=mesh, accumulate=accumulate, max_logit_penalty=0.1
        )
        for _ in range(2):
            loss, of_table, of_kernel = loss_and_gradients(table, kernel, TOKENS, WEIGHTS, 0.1)
            assert float(trainer.step(Batch(TOKENS, WEIGHTS, None))) == pytest.approx(loss, 1e-5)
            norm = np.hypot(np.linalg.norm(of_table), np.linalg.norm(of_kernel))
            assert float(trainer.gradient_norm) == pytest.approx(norm, 1e-5)
            table, kernel = table - 0.5 * of_table, kernel - 0.5 * of_kernel
        learned = matrices(trainer.model())
    for actual, expected in zip(learned, (table, kernel), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not mesh or trainer.model().table[...].addressable_data(0).size == table.size // 2


def test_bare_tokens_are_scored_up_to_their_pads():
    tokens, network = np.where(np.arange(6) > np.arange(7)[:, None], -1, TOKENS), Bigram()
    expected, _, _ = loss_and_gradients(*matrices(network), TOKENS, tokens[:, 1:] >= 0)
    assert float(Trainer(network, optax.sgd(0.5)).step(tokens)) == pytest.approx(expected, 1e-5)


def test_a_step_that_is_not_finite_changes_nothing():
    network = Bigram()
    network.table[...] = network.table[...].at[7].set(np.nan)
    trainer = Trainer(network, optimizer(0.1))
    assert np.isfinite(trainer.step([[1, 2, 3]]))
    before = jax.tree.map(np.array, trainer.learned)
    assert np.isnan(trainer.step([[1, 7, 3]]))
    jax.tree.map(np.testing.assert_array_equal, trainer.learned, before)


def test_dropout_draws_anew_at_each_step():
    trainer = Trainer(Bigram(dropout=0.5), optax.sgd(0.0), accumulate=2)
    assert len({float(trainer.step(TOKENS)) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([[1, -100, 3]], r"tokens\[0, 1\] is -100, .* 0 in `weights`"),
        ([[1, 8, 3]], r"ids must be in 0\.\.7; got 8"),
        ([[1, 2**32 + 1, 3]], r"ids must be in 0\.\.7"),
        ([1, 2, 3], r"must be \[B, T \+ 1\]"),
        ([[1.0, 2.0]], "must be integer ids"),
        (Batch(TOKENS, np.ones((7, 6)), None), r"weights must be \[B, T\] = \(7, 5\)"),
        (Batch(TOKENS, -WEIGHTS, None), "weights must be finite and not negative"),
    ],
)
def test_a_bad_batch_is_refused(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(Bigram(), optax.sgd(0.1)).step(batch)


def test_a_filter_that_selects_nothing_is_refused():
    with pytest.raises(ValueError, match="selects nothing"):
        Trainer(Bigram(), optax.sgd(0.1), nnx.LoRAParam)
