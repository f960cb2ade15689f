"""The model against logits and gradients from the official PyTorch code."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_rwkv import checkpoint, training
from jax_rwkv.nn import rwkv7

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODELS = ["tiny-v4", "random-v4", "tiny-v5.2", "tiny-v6", "tiny-v7", "random-v7"]
ONE_OF_EACH_VERSION = ["random-v4", "tiny-v5.2", "tiny-v6", "random-v7"]
LOGITS_BOUND = 1e-4
GRADIENT_BOUND = 1e-3
JOINING = 2 * rwkv7.TO_JOIN  # Rows of random-v7's tokens, for it to join its low-rank paths.

# The ops' own tests hold "xla" to the same masks and resets, and it is far slower to compile.
on_the_kernels = pytest.mark.parametrize("official", ["cuda"], indirect=True)
load_once = functools.cache(checkpoint.load)


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(params=["xla", "cuda"])
def official(request, reference_dir):
    """Gives a model, its reference tokens and their official logits."""

    def load(name="random-v7", dtype=jnp.float32, quantize=False):
        path = reference_dir / "checkpoints" / f"{name}.pth"
        expected = np.load(reference_dir / f"{name}.npz")
        model = copy.copy(load_once(path, dtype, quantize, implementation=request.param))
        return model, expected["tokens"], expected["logits"]

    return load


@pytest.mark.parametrize("name", MODELS)
def test_whole_sequence(official, name):
    model, tokens, expected = official(name)
    logits, _ = model(tokens[None])
    assert logits.dtype == jnp.float32
    assert error(logits[0], expected) <= LOGITS_BOUND


@on_the_kernels
def test_joined_low_rank_paths_follow_the_state_the_mask_and_resets(official):
    model, tokens, expected = official()
    start, mask = 5, np.ones((JOINING, len(tokens)), bool)
    mask[1:, [0, 1, 9, 10, -1]] = False
    reset, rows = np.zeros_like(mask), np.zeros(mask.shape, int)
    _, state = model(tokens[None, :start])
    rows[0], reset[0, 0] = tokens, True
    rows[1:, mask[1]] = tokens[start:]
    logits, _ = model(rows, state, mask, reset)
    assert error(logits[0], expected) <= LOGITS_BOUND
    assert error(logits[1, mask[1]], expected[start:]) <= LOGITS_BOUND


@pytest.mark.parametrize("name", MODELS)
def test_token_by_token_and_greedily_on(official, reference_dir, name):
    model, tokens, expected = official(name)
    state, rows = None, []
    for token in tokens:
        logits, state = model(token[None, None], state)
        rows.append(logits[0, 0])
    assert error(rows, expected) <= LOGITS_BOUND
    for token in np.load(reference_dir / f"{name}.npz")["greedy"]:
        assert np.argmax(logits) == token
        logits, state = model(token[None, None], state)


@pytest.mark.parametrize(
    ("name", "scan_layers", "remat"),
    [("tiny-v6", True, True), ("tiny-v7", True, False), ("random-v7", False, True)],
)
def test_gradients(official, reference_dir, name, scan_layers, remat):
    model, _, _ = official(name)
    model.scan_layers, model.remat = scan_layers, remat
    expected = dict(np.load(reference_dir / f"{name}-grads.npz"))
    tokens, expected_loss = expected.pop("tokens"), expected.pop("loss")

    def loss_of(model):
        logits, _ = model(tokens[None, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], tokens[1:]).mean()

    loss, gradients = nnx.jit(nnx.value_and_grad(loss_of))(model)
    by_name = {".".join(map(str, path)): g[...] for path, g in nnx.to_flat_state(gradients)}
    assert error(loss, expected_loss) <= LOGITS_BOUND
    assert len(expected) >= 38
    for parameter, gradient in expected.items():
        assert error(by_name[parameter].ravel(), gradient.ravel()) <= GRADIENT_BOUND, parameter


@on_the_kernels
@pytest.mark.parametrize(
    ("dtype", "bound", "rows"), [(jnp.float32, GRADIENT_BOUND, JOINING), (jnp.bfloat16, 4e-2, 1)]
)
def test_the_gradients_of_the_training_loss(official, reference_dir, dtype, bound, rows):
    model, _, _ = official("random-v7", dtype)
    expected = dict(np.load(reference_dir / "random-v7-grads.npz"))
    tokens, expected_loss = expected.pop("tokens"), expected.pop("loss")
    assert tokens[1:-1].all()  # Id 0 would start a document.
    loss, gradients = nnx.jit(nnx.value_and_grad(training.loss))(model, np.tile(tokens, (rows, 1)))
    by_name = {".".join(map(str, path)): g[...] for path, g in nnx.to_flat_state(gradients)}
    assert error(loss, expected_loss) <= bound / 10
    for parameter, gradient in expected.items():
        assert error(by_name[parameter].ravel(), gradient.ravel()) <= bound, parameter


@pytest.mark.parametrize(
    ("official", "name", "dtype", "bound"),
    [
        *(("cuda", name, jnp.bfloat16, 4e-2) for name in ONE_OF_EACH_VERSION),
        ("xla", "random-v7", jnp.bfloat16, 4e-2),
        ("cuda", "random-v7", jnp.float16, 5e-3),
    ],
    indirect=["official"],
)
def test_16_bit_compute_is_within_ten_roundings(official, name, dtype, bound):
    model, tokens, expected = official(name, dtype)
    tokens, expected = tokens[:40], expected[:40]
    logits, state = model(tokens[None])
    assert {x.dtype for x in jax.tree.leaves((logits, state))} == {np.dtype("float32")}
    assert error(logits[0], expected) <= bound


@pytest.mark.parametrize("name", ["tiny-v4", "random-v4"])
def test_8_bit_rwkv4_matches_the_official_runtime(official, reference_dir, name):
    model, tokens, _ = official(name, quantize=True)
    expected = np.load(reference_dir / f"{name}.npz")["logits_fp32i8"][:40]
    assert error(model(tokens[None, :40])[0][0], expected) <= LOGITS_BOUND


@on_the_kernels
@pytest.mark.parametrize("name", ["tiny-v5.2", "tiny-v6", "random-v7"])
def test_8_bit_models_compute_with_the_weights_they_save(official, tmp_path, name):
    model, tokens, expected = official(name, quantize=True)
    tokens, expected = tokens[:8], expected[:8]
    sizes = [x.size for x in jax.tree.leaves(model) if x.dtype == jnp.uint8]
    assert len(sizes) == 1 + len(model.blocks) * (6 if name == "random-v7" else 8)
    logits = model(tokens[None])[0][0]
    assert LOGITS_BOUND < error(logits, expected) < 0.05

    checkpoint.save(model, tmp_path / "dense.pth")
    implementation = model.blocks[0].implementation
    dense = checkpoint.load(tmp_path / "dense.pth", jnp.float32, implementation=implementation)
    assert error(logits, dense(tokens[None])[0][0]) <= LOGITS_BOUND


# Every document below is a prefix of the reference text, so the official logits are its answer.
# Rows have one length, 40, so that the tests share their compilations.
def layout(*rows):
    """Rows drawn as text: `R` starts a document, `x` continues it, `.` and `!` are padding.

    Returns each token's position in its document, the mask, and `reset` (also set on `!`).
    """
    cells = np.array([list(row.ljust(40, ".")) for row in rows])
    mask, reset = np.isin(cells, ["R", "x"]), np.isin(cells, ["R", "!"])
    count = mask.cumsum(axis=1) - 1
    return count - np.maximum.accumulate(np.where(cells == "R", count, 0), axis=1), mask, reset


PADDED = layout("", "xxx", "." * 23 + "x" * 17, "x.x!!x" + "." * 17 + "x" * 14)
PACKED = layout("RxR", "RR" + "R".ljust(30, "x"), "R".ljust(15, "x") + "RRxx", "..Rx.!x..Rxx")


def in_one_call(model, tokens, state, mask, reset):
    return model(tokens, state, mask, reset)


def in_a_layer_scan(model, tokens, state, mask, reset):
    model.scan_layers = True
    return model(tokens, state, mask, reset)


def next_logits(model, tokens, state):
    real = np.ones((len(tokens), 1), bool)
    return model(tokens[:, None], state, real, ~real)[0][:, 0]


def in_steps(model, tokens, state, mask, reset):
    columns = []
    for t in range(tokens.shape[1]):
        logits, state = model(tokens[:, [t]], state, mask[:, [t]], reset[:, [t]])
        columns.append(logits)
    return np.concatenate(columns, axis=1), state


@on_the_kernels
@pytest.mark.parametrize("name", ONE_OF_EACH_VERSION)
@pytest.mark.parametrize("run", [in_one_call, in_steps])
def test_padding_is_skipped_from_a_shared_state(official, run, name):
    model, tokens, expected = official(name)
    state = None
    for token in tokens[:5]:
        _, state = model(token[None, None], state)
    positions, mask, reset = PADDED
    padded = np.where(mask, tokens[5 + positions], -100)

    logits, after = run(model, padded, state, mask, reset)
    assert error(logits[mask], expected[5 + positions][mask]) <= LOGITS_BOUND
    assert not np.any(logits[~mask])
    for before, kept in zip(*map(jax.tree.leaves, (state, after)), strict=True):
        np.testing.assert_array_equal(kept[0], before[0])  # Row 0 is all padding.
    following = 5 + mask.sum(axis=1)
    assert error(next_logits(model, tokens[following], after), expected[following]) <= LOGITS_BOUND


@on_the_kernels
@pytest.mark.parametrize(
    ("name", "run"),
    [
        *itertools.product(ONE_OF_EACH_VERSION, [in_one_call, in_steps]),
        ("random-v7", in_a_layer_scan),
    ],
)
def test_packed_documents_start_clean_even_from_nan(official, run, name):
    model, tokens, expected = official(name)
    positions, mask, reset = PACKED
    poisoned = jax.tree.map(
        functools.partial(jnp.full_like, fill_value=np.nan), model.empty_state(4)
    )

    logits, after = run(model, tokens[positions], poisoned, mask, reset)
    assert error(logits[mask], expected[positions][mask]) <= LOGITS_BOUND
    following = positions[:, -1] + 1
    assert error(next_logits(model, tokens[following], after), expected[following]) <= LOGITS_BOUND


@on_the_kernels
def test_padding_and_packing_give_the_official_gradients(official, reference_dir):
    model, tokens, _ = official()
    expected = np.load(reference_dir / "random-v7-grads.npz")
    # An unrelated document, then the reference text with a gap in it; pads hold an invalid id.
    row = np.concatenate([tokens[7:10], tokens[:20], [-1, 999], tokens[20:-1]])
    mask = (row >= 0) & (row < 256)
    reset = np.arange(len(row)) == 3
    scored = np.flatnonzero(mask)[3:]

    def loss_of(model):
        logits, _ = model(row[None], mask=mask[None], reset=reset[None])
        return optax.softmax_cross_entropy_with_integer_labels(logits[0, scored], tokens[1:]).mean()

    gradients = nnx.jit(nnx.grad(loss_of))(model)
    by_name = {".".join(map(str, path)): g[...] for path, g in nnx.to_flat_state(gradients)}
    assert all(np.isfinite(gradient).all() for gradient in by_name.values())
    for name in set(expected) - {"tokens", "loss"}:
        assert error(by_name[name].ravel(), expected[name].ravel()) <= GRADIENT_BOUND, name
