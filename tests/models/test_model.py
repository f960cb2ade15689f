"""The model's initial values, numerics and input checks."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import rwkv7

pytestmark = pytest.mark.usefixtures("quick_compilation")

CONFIG = Config(version=7, vocab_size=50, num_layers=3, width=32, head_size=16)
TOKENS = np.array([[3, 0, 7, 49, 0], [0, 0, 0, 1, 2]])


@pytest.fixture(scope="module")
def fresh():
    return RWKV(CONFIG, implementation="reference", rngs=nnx.Rngs(0))  # Quickest to compile.


@pytest.fixture(scope="module")
def model(fresh):
    """With noise in every parameter: a fresh model's blocks add exactly zero."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda p: jnp.asarray(np.asarray(p) + 0.2 * rng.standard_normal(p.shape, np.float32)), fresh
    )


def abstract(**options):
    return nnx.eval_shape(lambda: RWKV(CONFIG, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize(
    ("width", "ranks"),
    [(64, (32, 32, 32, 32)), (768, (64, 64, 32, 128)), (4096, (160, 160, 96, 320))],
)
def test_default_sizes(width, ranks):
    config = Config(version=7, vocab_size=256, num_layers=1, width=width)
    assert (config.decay_rank, config.rate_rank, config.value_rank, config.gate_rank) == ranks
    assert (config.ffn_width, config.num_heads) == (4 * width, width // 64)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"version": 5.2}, ValueError, r"version must be 4, 5 \(for RWKV-5.2\), 6 or 7; got 5.2"),
        ({"version": 4}, ValueError, "RWKV-4: head_size does not apply"),
        ({"mix_rank": 8}, ValueError, "RWKV-7: mix_rank does not apply"),
        ({"width": 40}, ValueError, "multiple of head_size = 16; got 40"),
        ({"num_layers": 0}, ValueError, "num_layers must be positive"),
        ({"gate_rank": 0}, ValueError, "gate_rank must be positive"),
        ({"ffn_width": 3.5 * 32}, TypeError, "ffn_width must be an integer; got 112.0"),
    ],
)
def test_bad_config(change, kind, message):
    with pytest.raises(kind, match=message):
        dataclasses.replace(CONFIG, **change)


@pytest.mark.parametrize("num_layers", [1, 3])
def test_initial_vectors_follow_the_official_formulas(num_layers):
    model = RWKV(dataclasses.replace(CONFIG, num_layers=num_layers), rngs=nnx.Rngs(0))
    for layer, block in enumerate(model.blocks):
        down, up = 1 - layer / num_layers, layer / (num_layers - 1) if layer else 0
        for c in range(32):
            f, lin, z = c / 32, c / 31 - 0.5, (c % 16 - 7.5) / 7.5
            expected = {
                **dict.fromkeys(["x_r", "x_g"], 1 - f ** (0.2 * down)),
                **dict.fromkeys(["x_k", "x_v"], 1 - f ** (0.7 * down)),
                **dict.fromkeys(["x_w", "x_a"], 1 - f ** (0.9 * down)),
                "w0": -5.5 + 6 * (c / 31) ** (1 + up**0.3) + 2.5 * z * abs(z),
                "a0": -0.19 + 0.3 * z * abs(z) + 0.4 * lin,
                "v0": 0.73 - 0.4 * lin,
                "k_k": 0.71 - 0.1 * lin,
                "k_a": 1.02,
                "r_k": -0.04,
            }
            actual = {name: np.ravel(getattr(block.att, name)[...])[c] for name in expected}
            assert actual == pytest.approx(expected, abs=1e-6)
            assert np.ravel(block.ffn.x_k[...])[c] == pytest.approx(1 - f ** (down**4), abs=1e-6)
        scale = ((layer + 1) / num_layers) ** 0.7
        np.testing.assert_allclose(block.att.ln_x.scale[...], scale, rtol=1e-6)


def test_initial_matrices_are_zero_or_orthogonal(fresh):
    gains = [(fresh.head.kernel, 0.5 * math.sqrt(50 / 32))]
    for block in fresh.blocks:
        att, ffn = block.att, block.ffn
        gains += [(p, 0) for p in (att.w1, att.a1, att.v1, att.g1)]
        gains += [(p, 0) for p in (att.output.kernel, ffn.value.kernel)]
        gains += [(p, 0.1) for p in (att.w2, att.a2, att.v2, att.g2, att.key.kernel)]
        gains += [(p, 1) for p in (att.receptance.kernel, att.value.kernel, ffn.key.kernel)]
    for parameter, gain in gains:
        singular_values = np.linalg.svd(np.asarray(parameter[...], np.float64), compute_uv=False)
        np.testing.assert_allclose(singular_values, gain, rtol=1e-5)
    drawn = [np.asarray(parameter[...]).tobytes() for parameter, gain in gains if gain]
    assert len(set(drawn)) == len(drawn)
    assert 0.99e-4 < np.abs(fresh.emb.embedding[...]).max() <= 1e-4


def test_parameter_and_compute_dtypes_are_separate(monkeypatch):
    seen = []

    def spy(*inputs, state, **options):
        seen.append([x.dtype.name for x in (*inputs, state)] + [options["implementation"]])
        return inputs[0], state

    monkeypatch.setattr(rwkv7, "wkv7", spy)
    monkeypatch.setattr(rwkv7, "wkv7_step", None)
    model = abstract(dtype=jnp.bfloat16, param_dtype=jnp.float16, implementation="reference")
    logits, _ = jax.eval_shape(lambda model: model(TOKENS), model)
    assert {p.dtype.name for p in jax.tree.leaves(model)} == {"float16"}
    assert logits.dtype == jnp.float32
    # r, log_decay, k, v, a, b and the state.
    assert seen[0] == ["bfloat16", "float32", *["bfloat16"] * 4, "float32", "reference"]


def test_one_token_goes_through_the_step_op(monkeypatch):
    monkeypatch.setattr(rwkv7, "wkv7", None)
    logits, _ = jax.eval_shape(lambda model: model(np.zeros((7, 1), int)), abstract())
    assert logits.shape == (7, 1, 50)


@pytest.mark.parametrize("scan_layers", [False, True])
def test_remat_keeps_less_for_the_backward_pass(scan_layers):
    def kept(remat):
        def backward(model):
            return jax.vjp(lambda model: model(np.zeros((4, 256), int))[0], model)[1]

        model = abstract(remat=remat, scan_layers=scan_layers, implementation="xla")
        return sum(x.size for x in jax.tree.leaves(jax.eval_shape(backward, model)))

    assert kept(True) < kept(False) / 5


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_float32_products_ask_for_full_precision(version):
    sizes = {} if version == 4 else {"head_size": 16}
    config = Config(version=version, vocab_size=50, num_layers=2, width=32, **sizes)
    model = nnx.eval_shape(lambda: RWKV(config, implementation="xla", rngs=nnx.Rngs(0)))
    gradient = jax.jit(jax.grad(lambda model: model(TOKENS)[0].sum()))
    products = re.findall(r"dot_general.*", gradient.lower(model).as_text())
    assert len(products) > 20
    assert all("HIGHEST, HIGHEST" in product for product in products)


def test_zero_keys_have_finite_gradients(model):
    model = nnx.clone(model)
    for block in model.blocks:
        block.att.key.kernel[...] *= 0
    gradients = jax.jit(jax.grad(lambda model: jnp.square(model(TOKENS)[0]).sum()))(model)
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
    assert np.any(gradients.blocks[1].att.key.kernel[...])


def test_token_zero_is_a_real_token(model):
    """Swapping two rows of the embedding, and the ids with them, must change nothing."""
    swapped = nnx.clone(model)
    swapped.emb.embedding[...] = model.emb.embedding[...][np.r_[9, 1:9, 0, 10:50]]
    np.testing.assert_array_equal(model(TOKENS)[0], swapped(np.where(TOKENS, TOKENS, 9))[0])


@pytest.mark.parametrize("shape", [(2, 0), (0, 5)])
def test_empty_input(model, shape):
    _, state = model(TOKENS)
    state = jax.tree.map(lambda x: x[: shape[0]], state)
    logits, after = model(np.zeros(shape, int), state, mask=np.ones(shape, bool))
    assert logits.shape == (*shape, 50)
    jax.tree.map(np.testing.assert_array_equal, after, state)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.uint8, np.uint64, jnp.int8])
def test_any_integer_container(model, convert):
    np.testing.assert_array_equal(model(convert(TOKENS))[0], model(TOKENS)[0])


def test_unknown_ids_under_jit_poison_only_their_row(model):
    run = jax.jit(lambda tokens: model(tokens)[0])
    for bad in (-1, 50):
        tokens = TOKENS.copy()
        tokens[0, 2] = bad
        logits = run(tokens)
        assert np.isnan(logits[0, 2:]).all()
        np.testing.assert_array_equal(logits[1], run(TOKENS)[1])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_may_be_sharded(model, axis_type):
    expected, _ = model(TOKENS)
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        run = jax.jit(lambda model, tokens: model(tokens, mask=TOKENS >= 0))
        logits, _ = run(jax.device_put(model, jax.P()), jax.device_put(TOKENS, jax.P("rows")))
    assert logits.sharding.shard_shape(logits.shape) == (1, 5, 50)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"tokens": [[1, 50]]}, ValueError, r"must be in 0..49; tokens\[0, 1\] is 50"),
        ({"tokens": jnp.array([[-1]])}, ValueError, r"tokens\[0, 0\] is -1"),
        ({"tokens": np.array([[2**32 + 1]])}, ValueError, "is 4294967297"),
        ({"tokens": [1, 2]}, ValueError, r"\[B, T\]; got \(2,\). For one sequence"),
        ({"tokens": [[1, 2], [3]]}, ValueError, "rows of tokens must have one length"),
        ({"tokens": TOKENS * 1.0}, TypeError, "integer ids; got float64"),
        ({"tokens": "text"}, TypeError, "integer ids"),
        ({"mask": TOKENS}, TypeError, "mask must be bool; got int64"),
        ({"reset": TOKENS[:1] > 0}, ValueError, r"reset must be \[B, T\] = \(2, 5\)"),
        ({"state": TOKENS > 0}, TypeError, "state must be None or a tuple of BlockState"),
    ],
)
def test_bad_input(fresh, arguments, kind, message):
    with pytest.raises(kind, match=message):
        fresh(**{"tokens": TOKENS} | arguments)


def test_bad_state(fresh):
    state = fresh.empty_state(2)
    with pytest.raises(ValueError, match="must hold 3 blocks to match the model; got 2"):
        fresh(TOKENS, state[:2])
    with pytest.raises(ValueError, match=r"state\[0\].time_shift must be \(2, 32\).*got \(3, 32\)"):
        fresh(TOKENS, fresh.empty_state(3))
    with pytest.raises(TypeError, match="must be float32; got bfloat16"):
        fresh(TOKENS, jax.tree.map(jnp.bfloat16, state))


def test_bad_dtype():
    with pytest.raises(TypeError, match=r"param_dtype must be one of .*; got int8"):
        abstract(param_dtype=jnp.int8)
