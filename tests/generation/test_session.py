"""Sessions. They share their shapes, and so their compiled programs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import checkpoint
from jax_rwkv.generation import Sampling, Session as AnySession

pytestmark = pytest.mark.usefixtures("quick_compilation")

GREEDY = Sampling(temperature=0, stop_tokens=())
RANDOM = Sampling(top_k=50, stop_tokens=())
Session = functools.partial(AnySession, prefill_size=16)
# What release 7dc93b0 drew.
RELEASED_DRAWS = [
    (
        {},
        [
            [165, 202, 78, 90, 41, 106, 84, 123, 156, 123, 123, 216],
            [104, 99, 170, 200, 213, 237, 133, 15, 188, 95, 209, 47],
        ],
    ),
    (
        {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 0.5},
        [
            [171, 15, 171, 15, 117, 15, 133, 15, 30, 201, 119, 109],
            [104, 117, 173, 99, 209, 49, 37, 134, 211, 93, 209, 42],
        ],
    ),
    (
        {"top_k": 20, "top_p": 0.9, "frequency_penalty": 1},
        [
            [171, 15, 74, 117, 134, 104, 133, 15, 144, 133, 119, 93],
            [104, 117, 173, 95, 211, 237, 133, 151, 192, 15, 74, 13],
        ],
    ),
]


@pytest.mark.parametrize("name", ["random-v4", "tiny-v5.2", "tiny-v6", "random-v7"])
def test_the_official_greedy_tokens(reference_dir, name):
    path = reference_dir / "checkpoints" / f"{name}.pth"
    model = checkpoint.load(path, jnp.float32, implementation="cuda")
    model.scan_layers = True
    expected = np.load(reference_dir / f"{name}.npz")
    prompt, greedy = expected["tokens"].tolist(), expected["greedy"].tolist()
    assert Session(model, prefill_size=32).generate([prompt], 32, GREEDY) == [greedy]


def test_a_prompt_gives_the_same_tokens_alone_and_in_a_batch(case):
    prompts = [case.prompt, [0], case.prompt[:16], [5, 0, 0, 7] * 4 + [0]]
    alone = [Session(case.model).generate([prompt], 70, GREEDY)[0] for prompt in prompts]
    for first, second in ((0, 1), (2, 3)):
        together = Session(case.model).generate([prompts[first], prompts[second]], 70, GREEDY)
        assert together == [alone[first], alone[second]]
    assert len({tuple(row) for row in alone}) == 4
    assert {len(row) for row in alone} == {70}


def test_new_lengths_and_values_compile_nothing(case, compilations):
    session = Session(case.model)
    session.generate([[1], [2]], 1, RANDOM)
    compilations.clear()
    other = Sampling(temperature=2, top_k=9, top_p=0.3, frequency_penalty=1, stop_tokens=[3, 4])
    session = Session(case.model, seed=9)
    session.generate([[1] * 33, [2] * 5], 99, other)
    list(session.stream([[], [7]], 3, other))
    assert compilations == []
    session.generate([[], []], 1, Sampling(top_p=0.5))
    assert "jit(read)" not in compilations


@pytest.mark.parametrize(("options", "expected"), RELEASED_DRAWS)
def test_a_seed_gives_the_tokens_of_the_first_release(case, options, expected):
    sampling = Sampling(stop_tokens=(), **options)
    session = Session(case.model, seed=2**32 - 1)
    assert (
        list(map(list, zip(*session.stream([[1], [2, 3]], 12, sampling), strict=True))) == expected
    )


def test_the_state_is_updated_in_place(case):
    session = Session(case.model)
    session.generate([[1], [2]], 0)
    before = session._memory.state
    session.generate([[], []], 2, GREEDY)
    assert all(array.is_deleted() for array in jax.tree.leaves(before))


def test_no_array_moves_between_calls(case, monkeypatch):
    """On a GPU, XLA would record a step's CUDA graph again."""
    if jax.default_backend() == "cpu":  # There the copy can be a view, which pins its buffer.
        monkeypatch.setattr(type(jax.device_put(0)), "copy_to_host_async", lambda _: None)
    session = Session(case.model)

    def addresses():
        arrays = jax.tree.leaves((session._memory, session._progress, session._drawn))
        return [array.unsafe_buffer_pointer() for array in arrays]

    session.generate([[1], [2]], 2, RANDOM)
    before = addresses()
    session.generate([[3], []], 1, dataclasses.replace(RANDOM, temperature=2))
    assert addresses() == before


def test_a_stopped_row_waits_and_goes_on_from_its_stop_token(case):
    stop = next(i for i in range(3, 20) if case.greedy[i] not in case.greedy[:i])
    stopping = dataclasses.replace(GREEDY, stop_tokens=[case.greedy[stop]])
    session = Session(case.model)
    steps = list(session.stream([case.prompt, [1]], stop + 3, stopping))
    assert [step[0] for step in steps] == [*case.greedy[: stop + 1], None, None]
    assert session.generate([[], []], 5, GREEDY)[0] == case.greedy[stop + 1 :][:5]
    assert Session(case.model).generate([case.prompt], 10**9, stopping) == [case.greedy[: stop + 1]]


def test_a_kept_state_serves_many_sessions(case):
    opening = Session(case.model)
    assert opening.generate([case.prompt], 3, GREEDY) == [case.greedy[:3]]
    kept = opening.state
    opening.generate([[9]], 3, GREEDY)
    rows = Session(case.model, kept).generate([case.greedy[3:4], case.greedy[3:9]], 8, GREEDY)
    assert rows == [case.greedy[4:12], case.greedy[9:17]]
    for _ in range(2):
        assert Session(case.model, kept).generate([case.greedy[3:4]], 2, GREEDY) == [
            case.greedy[4:6]
        ]


def test_the_seed_decides_however_the_tokens_are_fetched(case):
    prompts = [case.prompt] * 2
    whole = Session(case.model, seed=1).generate(prompts, 70, RANDOM)
    assert whole[0] != whole[1]
    assert Session(case.model, seed=2).generate(prompts, 70, RANDOM)[0] != whole[0]
    session = Session(case.model, seed=1)
    stream = session.stream(prompts, 70, RANDOM)
    assert [next(stream) for _ in range(5)] == np.transpose(whole)[:5].tolist()
    assert session.generate([[], []], 65, RANDOM) == [row[5:] for row in whole]
    with pytest.raises(RuntimeError, match="ended by a later call"):
        next(stream)


def test_penalties_and_bans_follow_a_float64_loop(case):
    sampling = dataclasses.replace(
        GREEDY, presence_penalty=0.3, frequency_penalty=0.2, banned_tokens=case.greedy[:1]
    )
    (tokens,) = Session(case.model).generate([case.prompt], 100, sampling)
    logits, _ = case.model([case.prompt + tokens[:-1]])
    counts = np.zeros(256)
    for token, row in zip(tokens, np.asarray(logits[0, -100:], np.float64), strict=True):
        row[case.greedy[0]] = -np.inf
        assert token == np.argmax(row - 0.3 * (counts > 0) - 0.2 * counts)
        counts[token] += 1
    assert counts.max() > 1


def test_logits_that_are_not_finite_are_reported(case):
    model = nnx.clone(case.model)
    model.emb.embedding[...] = model.emb.embedding[...].at[7].set(jnp.nan)
    with pytest.raises(FloatingPointError, match="logits of row 1 are not finite"):
        Session(model).generate([[1], [7]], 1, GREEDY)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1], 1), TypeError, r"prompts\[0\] must be a list of token ids; got 1. For one text"),
        ((["text"], 1), TypeError, "must be a list of token ids; got 'text'"),
        (([[1, 256]], 1), ValueError, r"must be in 0\.\.255; got 256"),
        (([[1], [2]], 1), ValueError, r"it has 1 row\(s\), but got 2"),
        (([], 1), ValueError, "at least one prompt"),
        (([[1]], -1), ValueError, "max_tokens must be 0 or more"),
        (([[1]], 1, Sampling(stop_tokens=[256])), ValueError, "stop_tokens must be in 0"),
        (([[1]], 1, Sampling(banned_tokens=range(256))), ValueError, "leaves no token"),
    ],
)
def test_a_bad_call_leaves_the_session_as_it_was(case, arguments, kind, message):
    session = Session(case.model)
    session.generate([case.prompt], 0)
    with pytest.raises(kind, match=message):
        session.stream(*arguments)
    assert session.generate([[]], 3, GREEDY) == [case.greedy[:3]]


def test_the_first_prompt_must_not_be_empty(case):
    with pytest.raises(ValueError, match=r"prompts\[1\] is empty. To start a new document"):
        Session(case.model).generate([[1], []], 1)
