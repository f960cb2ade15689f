"""`rollout` and `score`, and a network of one's own under each way to generate."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from generation.helpers import GREEDY, RANDOM, Engine, drain, log_probabilities_of, text
from jax_rwkv.generation import Session, rollout, score

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_a_rollout_under_jit_and_vmap_draws_as_a_session_does(case):
    prompts, seeds = [[5, 6, 7], [8, 9]], [3, 4]
    stop = Session(case.model, seed=3, prefill_size=16).generate(prompts, 9, RANDOM)[0][4]
    sampling = dataclasses.replace(RANDOM, stop_tokens=[stop])
    tokens = np.array([[0, 5, 6, 7], [8, 0, 9, 0]])

    def one(model, key):
        return rollout(model, tokens, 9, key, sampling, mask=tokens > 0)

    keys = jnp.stack([jax.random.key(seed) for seed in seeds])
    results = jax.device_get(jax.jit(jax.vmap(one, (None, 0)))(case.model, keys))
    assert not results.mask[0, 0, 5:].any()
    for i, seed in enumerate(seeds):
        result = jax.tree.map(lambda x, i=i: x[i], results)
        session = Session(case.model, seed=seed, prefill_size=16)
        for row, drawn in enumerate(session.generate(prompts, 9, sampling)):
            padding = [0] * (9 - len(drawn))
            assert result.tokens[row].tolist() == drawn + padding
            assert result.mask[row].tolist() == [True] * len(drawn) + padding
            rows = log_probabilities_of(case.model, prompts[row] + drawn)[len(prompts[row]) - 1 :]
            expected = [*rows[np.arange(len(drawn)), drawn], *padding]
            np.testing.assert_allclose(result.log_probabilities[row], expected, atol=1e-4)
        for ours, theirs in zip(*map(jax.tree.leaves, (result.state, session.state)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_scores_are_those_of_the_official_logits(case):
    logits = case.expected["logits"].astype(np.float64)
    official = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    spans = [(1, 20), (17, 18), (3, 3), (16, len(case.prompt)), (1, 1)]
    contexts = [case.prompt[:start] for start, _ in spans]
    totals, is_greedy = score(
        case.model,
        [*contexts, case.prompt, case.prompt],
        [
            *(case.prompt[a:b] for a, b in spans),
            case.greedy,
            [*case.greedy[:20], case.greedy[20] ^ 1],
        ],
        batch_size=2,
        piece_size=16,
    )
    expected = [sum(official[i - 1, case.prompt[i]] for i in range(*span)) for span in spans]
    np.testing.assert_allclose(totals[:5], expected, rtol=1e-4)
    assert is_greedy.tolist() == [False, False, True, False, True, True, False]
    assert [x.shape for x in score(case.model, [], [])] == [(0,), (0,)]


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        ([[]], [[1]], r"contexts\[0\] is empty"),
        ([[1]], [], r"1 context\(s\), but 0 continuation"),
        ([[1]], [[-100]], r"continuations\[0\] must be in 0\.\.255"),
        ([1], [2], "must be a list of token ids"),
    ],
)
def test_bad_calls_of_score(case, contexts, continuations, message):
    with pytest.raises((ValueError, TypeError), match=message):
        score(case.model, contexts, continuations)


class Adder(nnx.Module):
    """Expects the sum of all tokens so far, plus one, modulo 256."""

    def __init__(self):
        self.head = nnx.Linear(256, 256, kernel_init=lambda *_: jnp.eye(256), rngs=nnx.Rngs(0))

    def initial_state(self, batch_size):
        return {"sum": jnp.ones(batch_size, jnp.int32)}

    def features(self, tokens, state=None, mask=None, reset=None):
        sums = state["sum"][:, None] + jnp.cumsum(tokens if mask is None else tokens * mask, 1)
        return jax.nn.one_hot(sums % 256, 256), {"sum": sums[:, -1]}


def test_a_network_of_ones_own():
    model, prompts = Adder(), [text(40, 0), [2]]
    expected = [[(sum(prompt) + 1) * 2**i % 256 for i in range(5)] for prompt in prompts]
    session = Session(model, prefill_size=16)
    assert session.generate(prompts, 3, GREEDY) == [row[:3] for row in expected]
    assert Session(model, session.state, prefill_size=16).generate([[0], [0]], 2, GREEDY) == [
        row[3:] for row in expected
    ]
    engine = Engine(model)
    requests = [engine.submit(prompt, 5, GREEDY) for prompt in prompts]
    drain(engine)
    assert [request.tokens for request in requests] == expected
    assert score(model, prompts, expected)[1].all()
    result = rollout(model, [[2], [2]], 5, jax.random.key(0), GREEDY, mask=[[True], [False]])
    assert result.tokens.tolist() == [expected[1], [-1, 0, 0, 0, 0]]
    assert np.isnan(result.log_probabilities[1, 0])
    with pytest.raises(TypeError, match="got Linear, which lacks features and head and"):
        Session(model.head)
