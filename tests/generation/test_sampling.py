"""The sampler, against a float64 sort."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from generation.helpers import kept_by_sorting
from jax_rwkv.generation import PRESETS, Sampling, _draw, sample
from jax_rwkv.generation._sampling import Method, prepare

pytestmark = pytest.mark.usefixtures("quick_compilation")

draw_many = jax.jit(jax.vmap(_draw.draw, (None, None, 0, None, None)), static_argnums=3)
truncate = jax.jit(_draw._truncate, static_argnums=2)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 2, 5, 4]),
        ({"temperature": 0.5}, [1, 64, 4, 25, 16]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e39, "banned_tokens": [0, 3]}, [0, 1, 1, 0, 1]),
        ({"temperature": 1e300, "top_k": 2}, [0, 1, 0, 1, 0]),
        ({"top_k": 2}, [0, 8, 0, 5, 0]),
        ({"top_k": 0}, [1, 8, 2, 5, 4]),
        ({"top_p": 0.7}, [0, 8, 0, 5, 4]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 8, 0, 5, 0]),
        ({"top_k": 3, "top_p": 0.7, "official_order": True}, [0, 8, 0, 5, 4]),
        ({"temperature": 0.5, "top_p": 0.7}, [0, 64, 0, 25, 0]),
        ({"temperature": 0.5, "top_p": 0.7, "official_order": True}, [0, 64, 0, 25, 16]),
        ({"top_k": 2, "banned_tokens": [1]}, [0, 0, 0, 5, 4]),
        ({"top_k": 4, "banned_tokens": [1, 3]}, [1, 0, 2, 0, 4]),
        ({"presence_penalty": 1e39, "banned_tokens": [0, 1, 3, 4]}, [0, 0, 1, 0, 0]),
        ({"frequency_penalty": -1e39, "top_p": 0.5}, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, weights):
    draws = 20_000
    method, rules = prepare(Sampling(**options), 5)
    keys = jax.random.split(jax.random.key(0), draws)
    arguments = np.log([1, 8, 2, 5, 4]), np.array([0, 0, 1e9, 0, 0]), keys
    tokens = draw_many(*arguments, method, rules)
    expected = np.array(weights) / sum(weights)
    deviation = np.sqrt(expected * (1 - expected) / draws)
    assert np.all(np.abs(np.bincount(tokens, minlength=5) / draws - expected) <= 4 * deviation)
    # As beside a request that needs more stages.
    np.testing.assert_array_equal(draw_many(*arguments, Method.TOP_K, rules), tokens)


@pytest.mark.parametrize("spread", [1e-6, 0.5, 4, 1e4])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["distinct", "ties"])
def test_a_whole_vocabulary_is_cut_where_a_sort_cuts_it(spread, dtype):
    rng = np.random.default_rng(0)
    logits = (spread * rng.standard_normal(50_277)).astype(dtype).astype(np.float32)
    logits[rng.integers(len(logits), size=100)] = -np.inf
    gaps = logits.max() - logits
    for top_k, top_p, official_order in [
        (0, 0.5, 0),
        (0, 0.95, 1),
        (1, 1, 0),
        (30_000, 1, 0),
        (40, 0.7, 0),
        (900, 0.3, 1),
    ]:
        sampling = Sampling(
            temperature=0.7, top_k=top_k, top_p=top_p, official_order=official_order
        )
        rules = prepare(sampling, len(gaps))[1]
        kept = np.isfinite(truncate(gaps, rules.temperature, Method.TOP_K, rules))
        # Only the rounding of a float32 sum may move the cut.
        fewest, most = (
            kept_by_sorting(gaps, dataclasses.replace(sampling, top_p=top_p * factor))
            for factor in ((1, 1) if top_p == 1 else (1 - 2e-6, 1 + 2e-6))
        )
        assert np.all((fewest <= kept) & (kept <= most)), sampling


def test_a_count_decays_but_never_to_nothing():
    rules, counts = prepare(Sampling(penalty_decay=1e-20), 3)[1], np.zeros(3, np.float32)
    for token in (0, 1, 1, 1):
        counts = _draw.count(counts, token, rules)
    assert 0 < counts[0] < 1e-30
    assert counts[1:].tolist() == [1, 0]


@pytest.mark.parametrize("size", [3, 50, 5000])
def test_the_likeliest_tokens(size):
    logits = np.random.default_rng(0).standard_normal(size).astype(np.float32)
    logits[: size // 200] += 3  # Many in one group.
    ids, log_probabilities = jax.jit(_draw.likeliest, static_argnums=1)(logits, 20)
    best = np.argsort(-logits)[:20]
    np.testing.assert_array_equal(ids, best)
    expected = logits[best] - np.log(np.exp(logits.astype(np.float64)).sum())
    np.testing.assert_allclose(log_probabilities, expected, atol=1e-5)


def test_sample_under_jit_and_vmap():
    logits = np.broadcast_to(np.log([1, 8, 2, 5, 4]), (3, 2, 2000, 5)).astype(jnp.bfloat16)
    counts = np.broadcast_to([0, 1, 0, 0, 0], logits.shape)
    sampling, keys = Sampling(top_k=2, presence_penalty=9), jax.random.split(jax.random.key(0), 3)
    tokens = jax.jit(jax.vmap(sample, (0, 0, None, 0)))(logits, keys, sampling, counts)
    assert (tokens.shape, tokens.dtype) == ((3, 2, 2000), jnp.int32)
    assert np.unique(tokens).tolist() == [3, 4]
    assert abs(np.mean(tokens == 3) - 5 / 9) < 0.02
    np.testing.assert_array_equal(
        jax.jit(sample)(logits[1], keys[1], sampling, counts[1]), tokens[1]
    )


def test_sample_takes_minus_infinity_as_a_ban_and_shows_other_faults():
    inf = np.inf
    logits = np.array([[9, -inf, -9], [0, np.nan, 0], [0, inf, 0], [0, -inf, -inf]])
    sampling = Sampling(temperature=1e30, banned_tokens=[0])
    assert jax.jit(sample)(logits, jax.random.PRNGKey(0), sampling).tolist() == [2, -1, -1, -1]


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([1, 2], {}, "logits must be floating-point"),
        (1.0, {}, r"logits must be \[..., V\]"),
        ([1.0, 2], {"sampling": PRESETS["chat"]}, "the penalties need counts"),
        ([1.0, 2], {"counts": [1]}, r"counts must be \(2,\)"),
        ([1.0, 2], {"sampling": "chat"}, "sampling must be a Sampling"),
    ],
)
def test_bad_calls_of_sample(logits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(logits, jax.random.key(0), **options)


def test_settings_may_be_arrays():
    given = Sampling(temperature=jnp.array(0.5), top_k=np.array(0), official_order=np.array(True))
    assert {given} == {Sampling(temperature=0.5, top_k=0, official_order=True)}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_p": -0.1},
        {"top_k": -1},
        {"presence_penalty": np.nan},
        {"penalty_decay": 1.1},
        {"official_order": "no"},
        {"stop_tokens": "."},
    ],
)
def test_bad_sampling(options):
    with pytest.raises((ValueError, TypeError), match=f"Sampling: {next(iter(options))} must be"):
        Sampling(**options)
