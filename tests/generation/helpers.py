"""What the tests of generation share."""

import functools

import jax
import numpy as np

from jax_rwkv.generation import Engine as AnyEngine, Sampling

GREEDY = Sampling(temperature=0, stop_tokens=())
RANDOM = Sampling(top_k=50, presence_penalty=0.5, stop_tokens=())
Engine = functools.partial(AnyEngine, slots=4, batch_sizes=[1], piece_shapes=[(1, 32), (2, 16)])


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


def run(engine, *arguments, **options):
    request = engine.submit(*arguments, **options)
    drain(engine)
    return request


def text(length, seed):
    return np.random.default_rng(seed).integers(1, 256, length).tolist()


def log_probabilities_of(model, tokens):
    """In one pass over the text, which shares no code with generation."""
    logits = np.asarray(_logits(model, np.pad(tokens, (0, 160 - len(tokens)))[None]), np.float64)
    return (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[0, : len(tokens)]


_logits = jax.jit(lambda model, tokens: model(tokens)[0])


def assert_greedy(model, prompt, tokens):
    rows = log_probabilities_of(model, [*prompt, *tokens])[len(prompt) - 1 : -1]
    assert np.all(rows[np.arange(len(tokens)), tokens] >= rows.max(-1) - 1e-4)


def kept_by_sorting(gaps, sampling):
    ranked = np.sort(gaps.astype(np.float64))
    in_top_k = ranked <= ranked[min(sampling.top_k or len(gaps), len(gaps)) - 1]
    weights = np.exp(-ranked if sampling.official_order else -ranked / sampling.temperature)
    weights *= sampling.official_order | in_top_k
    before = (np.cumsum(weights) - weights) / weights.sum()
    return gaps <= ranked[in_top_k & ((before < sampling.top_p) | (sampling.top_p == 1))].max()
