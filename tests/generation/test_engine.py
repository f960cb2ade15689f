"""The engine. Most engines here share their shapes, and so their compiled programs."""

import concurrent.futures
import dataclasses
import functools
import gc
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from generation.helpers import (
    GREEDY,
    RANDOM,
    Engine,
    assert_greedy,
    drain,
    log_probabilities_of,
    run,
    text,
)
from jax_rwkv import checkpoint, tokenizer
from jax_rwkv.generation import Engine as AnyEngine, Sampling, Session

pytestmark = pytest.mark.usefixtures("quick_compilation")

BYTES = tokenizer.load("bytes")


@pytest.mark.parametrize("name", ["random-v4", "tiny-v5.2", "tiny-v6", "random-v7"])
def test_the_official_greedy_tokens_in_a_slot_that_was_used(reference_dir, name):
    path = reference_dir / "checkpoints" / f"{name}.pth"
    model = checkpoint.load(
        path, jnp.float32, implementation="cuda" if name == "random-v7" else "reference"
    )
    expected = np.load(reference_dir / f"{name}.npz")
    engine = AnyEngine(model, slots=2, batch_sizes=[], cache_bytes=0, piece_shapes=[(2, 16)])
    engine.submit([7, 8], 7, GREEDY)
    engine.submit([9], 2, GREEDY)
    assert run(engine, expected["tokens"], 6, GREEDY).tokens == expected["greedy"][:6].tolist()


def test_a_request_draws_as_that_row_of_a_session_whatever_its_neighbours_do(case):
    prompts = [case.prompt, [3]]
    expected = Session(case.model, seed=2**32 - 1, prefill_size=16).generate(prompts, 30, RANDOM)
    engine, requests = Engine(case.model), []
    for row, prompt in enumerate(prompts):
        engine.submit(
            text(40, row), 9, Sampling(top_p=0.5, frequency_penalty=3, banned_tokens=[15])
        )
        requests.append(engine.submit(prompt, 30, RANDOM, seed=2**32 - 1, row=row))
        greedy = engine.submit(case.prompt, 5, GREEDY)
        for _ in range(7):
            engine.step()
    drain(engine)
    assert [request.tokens for request in requests] == expected
    assert greedy.tokens == case.greedy[:5]


def test_events_and_decaying_penalties_follow_a_float64_loop(case):
    sampling = dataclasses.replace(
        GREEDY, presence_penalty=0.2, frequency_penalty=1, penalty_decay=0.8
    )
    engine = Engine(case.model, BYTES)
    request = engine.submit([1, 2, 3], 100, sampling, alternatives=3)
    events = drain(engine)
    assert [event.token for event in events] == request.tokens
    assert [event.finish_reason for event in events] == [None] * 99 + ["length"]
    assert "".join(event.text for event in events) == request.text == BYTES.decode(request.tokens)
    counts, rows = np.zeros(256), log_probabilities_of(case.model, [1, 2, 3, *request.tokens])
    for event, row in zip(events, rows[2:-1], strict=True):
        assert event.token == np.argmax(row - 0.2 * (counts > 0) - counts)
        assert event.log_probability == pytest.approx(row[event.token], abs=1e-4)
        best = np.argsort(-row)[:3]
        np.testing.assert_allclose(event.alternatives, np.stack([best, row[best]], 1), atol=1e-4)
        counts = 0.8 * counts + (np.arange(256) == event.token)
    assert len(set(request.tokens)) < 100


def test_a_stop_string_or_token_ends_a_request_and_is_not_in_its_text(case):
    engine = Engine(case.model, BYTES)
    letters = dataclasses.replace(RANDOM, banned_tokens=[*range(97), *range(123, 256)])
    whole = run(engine, "abc", 30, letters).text
    stop = whole[10:13]
    request = run(engine, "abc", 30, letters, stop=["no such text", stop])
    at = whole.index(stop)
    assert (request.text, request.finish_reason) == (whole[:at], "stop")
    assert bytes(request.tokens).decode() == whole[: at + 3]
    assert run(engine, "abc", 12, letters, stop=stop).text == whole[:12]

    request = run(engine, "abc", 30, dataclasses.replace(letters, stop_tokens=[ord(whole[5])]))
    at = whole.index(whole[5])
    assert (request.text, request.tokens[at:]) == (whole[:at], [ord(whole[5])])


def test_a_kept_state_serves_later_requests(case):
    stop = next(i for i in range(3, 20) if case.greedy[i] not in case.greedy[:i])
    stopping = dataclasses.replace(GREEDY, stop_tokens=[case.greedy[stop]])
    engine = Engine(case.model)
    kept = run(engine, case.prompt, 32, stopping, keep_state=True).state
    for state in (kept, jax.device_get(list(kept))):
        request = run(engine, case.greedy[stop:][:1], 5, GREEDY, state=state)
        assert request.tokens == case.greedy[stop + 1 :][:5]
    # The cache does not take that text for one that started from nothing.
    assert run(engine, case.greedy[stop:][:1], 5, GREEDY).cached_tokens == 0


def test_a_request_that_fails_ends_alone_and_leaves_its_slot_usable(case):
    model = nnx.clone(case.model)
    model.emb.embedding[...] = model.emb.embedding[...].at[7].set(jnp.nan)
    engine = Engine(model)
    failing = [engine.submit([1, 7], 5) for _ in range(3)]
    requests = [engine.submit(case.prompt, 8, GREEDY) for _ in range(4)]
    events = [event for event in drain(engine) if event.request in failing]
    assert [(event.token, event.finish_reason) for event in events] == [(None, "error")] * 3
    assert failing[0].error == "Engine: the logits of this request are not finite."
    assert [request.tokens for request in requests] == [case.greedy[:8]] * 4


def test_cancelling_and_counts(case):
    engine = Engine(case.model)
    requests = [engine.submit([i], 9, GREEDY) for i in range(6)]
    assert (engine.waiting, engine.running) == (6, 0)
    engine.step(), engine.step()
    assert (engine.waiting, engine.running) == (2, 4)
    for request in (requests[0], requests[5], requests[5]):
        engine.cancel(request)
    assert (engine.waiting, engine.running) == (1, 3)
    assert {event.request for event in engine.step()} == set(requests[1:5])
    drain(engine)
    engine.cancel(requests[1])
    assert [r.finish_reason for r in requests] == ["cancelled", *["length"] * 4, "cancelled"]
    assert engine.step() == []


def test_a_long_prompt_holds_up_neither_decoding_nor_a_short_prompt(case):
    engine = Engine(case.model)
    first = engine.submit([1], 9, GREEDY)
    engine.step()
    long, short = engine.submit(text(150, 0), 3, GREEDY), engine.submit([2], 3, GREEDY)
    for _ in range(4):
        engine.step()
    assert (len(first.tokens), long.tokens, len(short.tokens)) == (5, [], 3)
    drain(engine)
    assert_greedy(case.model, text(150, 0), long.tokens)


def test_nothing_compiles_after_the_warm_up(case, compilations):
    engine = Engine(case.model, BYTES, slots=3, batch_sizes=[], piece_shapes=[(2, 16)])
    engine.warm_up()
    assert compilations.count("jit(read)") == 2  # Once each, though they are also run.
    compilations.clear()
    kept = run(engine, "a", 0, keep_state=True).state
    for i, sampling in enumerate([RANDOM, GREEDY, Sampling(top_p=0.5), Sampling()]):
        engine.submit(text(20 * i + 1, 0), 3 * i + 1, sampling, seed=i, alternatives=i)
    engine.submit("b", 2, state=jax.device_get(kept))
    engine.submit("b", 2, state=kept)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(drain, engine).result()
    assert compilations == []


class TestTheCache:
    def cached(self, engine, model, prompt, **options):
        request = run(engine, prompt, 4, GREEDY, **options)
        assert_greedy(model, prompt, request.tokens)
        return request.cached_tokens

    def test_a_next_turn_reads_only_what_is_new(self, case):
        engine, prompt = Engine(case.model), text(100, 0)
        reply = run(engine, prompt, 10, GREEDY).tokens
        assert self.cached(engine, case.model, [*prompt, *reply, 1, 2]) == 110
        assert self.cached(engine, case.model, [*prompt, *reply[:5], 0]) == 100
        assert self.cached(engine, case.model, prompt) == 100
        assert self.cached(engine, case.model, [*prompt[:-5], 0, 0]) == 64

    def test_a_shared_opening_is_found(self, case):
        engine, opening = Engine(case.model), text(50, 0)
        prompts = [[*opening, *text(70, seed)] for seed in (1, 2, 3)]
        assert [self.cached(engine, case.model, prompt) for prompt in prompts] == [0, 0, 50]

    def test_or_named(self, case):
        engine, opening = Engine(case.model), text(5, 0)
        assert self.cached(engine, case.model, [*opening, 1], cache_at=[0, 5]) == 0
        assert self.cached(engine, case.model, [*opening, 2]) == 5

    def test_requests_that_come_together_read_it_once(self, case):
        engine, opening = Engine(case.model), text(50, 0)
        prompts = [[*opening, i] for i in (1, 2, 3, 3, 4)]
        requests = [engine.submit(prompt, 4, GREEDY) for prompt in prompts]
        engine.step()
        engine.cancel(requests[0])  # The next takes over.
        drain(engine)
        assert [request.cached_tokens for request in requests[1:]] == [0, 50, 51, 50]
        for prompt, request in zip(prompts[1:], requests[1:], strict=True):
            assert_greedy(case.model, prompt, request.tokens)

    def test_it_stays_within_its_bytes(self, case):
        one = sum(x.nbytes for x in jax.tree.leaves(case.model.initial_state(1))) + 4 * 256
        small = functools.partial(Engine, case.model, slots=1, piece_shapes=[(1, 1)])
        engine = small(cache_bytes=3 * one - 1)
        hits = [run(engine, [token], 0).cached_tokens for token in (1, 2, 1, 3, 1, 2)]
        assert (hits, engine.cached_bytes) == ([0, 0, 1, 0, 1, 0], 2 * one)
        engine = small(cache_bytes=one - 1)
        assert [run(engine, [1], 0).cached_tokens for _ in range(2)] == [0, 0]


def test_2000_requests_of_which_a_tenth_go_wrong(case):
    rng, engine = random.Random(0), Engine(case.model, BYTES)
    whole, start = case.prompt + case.greedy, len(case.prompt)
    for sampling in (GREEDY, RANDOM, GREEDY):
        engine.submit([1], 3, sampling)
    run(engine, [1], 9, GREEDY)
    gc.collect()
    arrays, expected, doomed, ended = len(jax.live_arrays()), {}, [], weakref.WeakSet()
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        for number in range(2000):
            length, count = rng.randrange(start, start + 28), rng.randrange(5)
            if number % 20 == 0:
                with pytest.raises(ValueError, match=r"must be in 0\.\.255"):
                    engine.submit([*whole, 256], count)
            elif number % 20 == 1:
                doomed.append(engine.submit(text(rng.randrange(1, 99), number), 10**6, RANDOM))
            else:
                expected[engine.submit(whole[:length], count, GREEDY)] = whole[length:][:count]
            if doomed and number % 20 == 19:
                ended.add(doomed[-1])
                other_thread.submit(engine.cancel, doomed.pop())
            engine.step()
    drain(engine), engine.step()
    assert len(expected) == 1800
    assert all(request.tokens == tokens for request, tokens in expected.items())
    ended |= expected
    expected.clear()
    gc.collect()
    assert (len(ended), sorted(engine._scheduler._free)) == (0, [0, 1, 2, 3])
    assert len(jax.live_arrays()) <= arrays


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"prompt": []}, ValueError, "prompt is empty"),
        ({"prompt": "text"}, TypeError, "give the engine a tokenizer"),
        ({"prompt": [[1]]}, TypeError, "must be a list of token ids"),
        ({"max_tokens": -1}, ValueError, "max_tokens must be 0 or more"),
        ({"stop": "."}, ValueError, "stop strings need a tokenizer"),
        ({"stop": [""]}, ValueError, "must not be empty"),
        ({"stop": [1]}, TypeError, "Ids go in Sampling's stop_tokens"),
        ({"seed": -1}, ValueError, "seed must be in"),
        ({"alternatives": 21}, ValueError, r"alternatives must be in 0\.\.20"),
        ({"cache_at": [2]}, ValueError, r"cache_at must be in 0\.\.1"),
        ({"state": ()}, ValueError, "state must be built as the model's initial_state is"),
        ({"sampling": Sampling(stop_tokens=[256])}, ValueError, "stop_tokens must be in 0"),
    ],
)
def test_a_bad_request_is_refused(case, options, kind, message):
    engine = Engine(case.model)
    with pytest.raises(kind, match=message):
        engine.submit(**{"prompt": [1], "max_tokens": 1} | options)
    assert not engine.busy


def test_a_state_must_have_one_row(case):
    with pytest.raises(ValueError, match=r"state\[0\].time_shift must be \(1, \d+\); got \(2, "):
        Engine(case.model).submit([1], 1, state=case.model.initial_state(2))
