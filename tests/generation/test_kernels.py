"""The sampler's kernel against a float64 sort, the copies, and an engine that runs on them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.harness import compile_for

from generation.helpers import GREEDY, drain, kept_by_sorting, run
from jax_rwkv import checkpoint
from jax_rwkv.generation import PRESETS, Engine, Sampling, Session
from jax_rwkv.generation._draw_rows import draw_rows
from jax_rwkv.generation._sampling import Method, prepare
from jax_rwkv.ops import copies

pytestmark = pytest.mark.usefixtures("quick_compilation")

BOTH = pytest.mark.parametrize(
    "implementation", [pytest.param("cuda", marks=pytest.mark.sanitize), "xla"]
)
SAMPLINGS = [
    PRESETS["think"],
    # So hot that each token kept is as likely, and a wrong cut shows.
    Sampling(temperature=1e3, top_k=9, top_p=0.6, official_order=True),
    Sampling(temperature=0.7, banned_tokens=range(0, 60, 2)),
    Sampling(temperature=0, frequency_penalty=-1, penalty_decay=1e-50),
    PRESETS["creative"],
    Sampling(temperature=1e3, top_k=3),
    Sampling(temperature=4, top_k=6, top_p=0.5),
]


def compiled(function, *arguments, implementation, target):
    targets = [f"jax_rwkv_{target}"] if implementation == "cuda" else []
    function = partial(function, implementation=implementation)
    return compile_for(function, *arguments, targets=targets)


def drawn_by_sorting(logits, counts, sampling, noises):
    penalties = sampling.presence_penalty + counts * sampling.frequency_penalty
    scores = logits.astype(np.float64) - (counts > 0) * penalties
    scores[list(sampling.banned_tokens)] = -np.inf
    if not sampling.temperature:
        return scores.argmax()
    gaps, size = scores.max() - scores, len(noises[1])
    scores = np.where(kept_by_sorting(gaps, sampling), -gaps / sampling.temperature, -np.inf)
    groups = np.pad(scores, (0, -len(scores) % size), constant_values=-np.inf).reshape(-1, size)
    group = (np.logaddexp.reduce(groups, axis=1) + noises[0]).argmax()
    return group * size + (groups[group] + noises[1]).argmax()


@BOTH
@pytest.mark.parametrize(("vocab_size", "rows"), [(61, 70), (60_004, 3)])
def test_each_row_draws_by_its_own_rules(implementation, vocab_size, rows):
    rng, size, group_size = np.random.default_rng(0), rows + 3, math.isqrt(vocab_size)
    logits = rng.normal(0, 3, (size + 1, vocab_size)).astype(np.float32)
    logits[:, -5:] += 5  # Where shared memory has ended.
    counts = (rng.random((size, vocab_size)) * 10 - 7).clip(0).astype(np.float32)
    samplings = [SAMPLINGS[slot % len(SAMPLINGS)] for slot in range(size)]
    rules = jax.tree.map(lambda *x: np.stack(x), *(prepare(s, vocab_size)[1] for s in samplings))
    logits[rows, 7], logits[rows + 1, -1] = np.nan, -np.inf
    slots = np.array([*rng.permutation(rows), rows, rows + 1, -1], np.int32)
    keys = jax.random.split(jax.random.key(0), len(slots))
    noises = [
        np.array(jax.vmap(lambda k: jax.random.gumbel(jax.random.split(k)[i], (n,)))(keys))  # noqa: B023
        for i, n in enumerate((math.ceil(vocab_size / group_size), group_size))
    ]

    arguments = jax.random.key_data(keys), slots, logits, counts, rules
    function = partial(draw_rows, method=Method.TOP_K)
    function = compiled(function, *arguments, implementation=implementation, target="draw")
    tokens, log_probabilities, finite, after = map(np.array, function(*arguments))

    assert finite[:-1].tolist() == [True] * rows + [False] * 2
    np.testing.assert_array_equal(after[-1], counts[-1])
    for row, slot in enumerate(slots[:rows]):
        sampling, noise = samplings[slot], [each[row] for each in noises]
        token = drawn_by_sorting(logits[slot], counts[slot], sampling, noise)
        assert tokens[row] == token, sampling
        expected = logits[slot, token] - np.logaddexp.reduce(logits[slot].astype(np.float64))
        assert log_probabilities[row] == pytest.approx(expected, abs=1e-5)
        counted = counts[slot].astype(np.float64) * sampling.penalty_decay
        counted[token] += 1
        np.testing.assert_allclose(after[slot], counted, 1e-6, 1e-30)
        np.testing.assert_array_equal(after[slot] > 0, counted > 0)


@pytest.mark.sanitize
@pytest.mark.parametrize(("shape", "dtype"), [((3, 33, 65), "float32"), ((502, 2), "bfloat16")])
def test_unstack_copies_each_row_whole(shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(jnp.dtype(dtype))
    rows = compiled(copies.unstack, x, implementation="cuda", target="unstack")(x)
    assert [row.shape for row in rows] == [shape[1:]] * shape[0]
    assert np.stack(rows).tobytes() == x.tobytes()


@BOTH
def test_slots_are_copied_in_each_pool_unless_one_is_outside(implementation):
    rng = np.random.default_rng(0)
    shapes = [(5, 3, 22_000), (5,), *[(5, 1)] * 255 * (implementation == "cuda")]
    pools = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    arguments = *np.array([[0, 3, 2, -1, 2], [4, 1, -1, 1, 5]], np.int32), *pools
    copy = compiled(
        copies.copy_slots, *arguments, implementation=implementation, target="copy_slots"
    )
    for before, after in zip(pools, copy(*arguments), strict=True):
        np.testing.assert_array_equal(after, before[[4, 1, 2, 1, 4]])


def test_an_engine_and_a_session_on_the_kernels(reference_dir, case):
    path = reference_dir / "checkpoints" / "random-v4.pth"
    model = checkpoint.load(path, jnp.float32, implementation="cuda")
    engine = Engine(model, slots=2, batch_sizes=[], piece_shapes=[(1, 16)])
    assert len(engine._pool._model[1]) < len(jax.tree.leaves(model)) / 2
    assert run(engine, case.prompt, 4, GREEDY).tokens == case.greedy[:4]
    requests = [engine.submit(case.prompt + case.greedy[:n], 3, GREEDY) for n in (0, 6)]
    drain(engine)
    assert [request.tokens for request in requests] == [case.greedy[:3], case.greedy[6:9]]
    assert all(request.cached_tokens >= len(case.prompt) for request in requests)
    assert Session(model, prefill_size=1).generate([case.prompt], 4, GREEDY) == [case.greedy[:4]]
