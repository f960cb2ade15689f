"""RWKV-7's decoding kernels, against a float64 loop over the same rounded weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from ops.harness import BOUNDS, assert_close, compile_for, widen

import jax_rwkv
from jax_rwkv import training
from jax_rwkv._binding import extension
from jax_rwkv.checkpoint import abstract_model
from jax_rwkv.models import BlockState, Config
from jax_rwkv.nn import QuantizedLinear

TARGET = "jax_rwkv_rwkv7_decode"
RANKS = {"decay_rank": 24, "rate_rank": 8, "value_rank": 32, "gate_rank": 136}
# Neither width is whole strips or tiles, and the hidden one is longer than a ring of tiles.
SMALL = Config(version=7, vocab_size=50, num_layers=2, width=192, ffn_width=848, **RANKS)


@functools.cache
def make(dtype="bfloat16", quantize=False, config=SMALL):
    """About nine in ten of the channel mix's hidden values are zero."""
    options = {"dtype": dtype, "param_dtype": dtype, "implementation": "cuda"}
    model, rng = abstract_model(config, options), np.random.default_rng(0)
    for path, node in list(nnx.iter_graph(model)):
        if isinstance(node, nnx.Param):
            value = rng.random(node.shape, np.float32)
            if value.ndim == 2:
                value = (2 * value - 1) * len(value) ** -0.5
            if path[-3:-1] == ("ffn", "key"):
                value -= 1.5 / len(value)
            node.set_value(jnp.asarray(value.astype(node.dtype)))
    for mix in [mix for block in model.blocks for mix in (block.att, block.ffn)] * quantize:
        for name, layer in list(vars(mix).items()):
            if isinstance(layer, nnx.Linear):
                matrix = jax_rwkv.quantize(layer.kernel[...])
                setattr(mix, name, QuantizedLinear(matrix, layer, "cuda"))
    return model


def weights(module):
    if isinstance(module, QuantizedLinear):
        values, mx, rx, my, ry = (np.asarray(x, np.float64) for x in module.matrix())
        return (values + 0.5) * ry[:, None] * rx + my[:, None] + mx
    return widen((module.kernel if isinstance(module, nnx.Linear) else module)[...])


def normalise(x, norm, epsilon=1e-5):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x.reshape(len(x), -1) * weights(norm.scale) + weights(norm.bias)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def time_mix(att, x, previous, state, v_first):
    def p(name):
        return weights(getattr(att, name))

    def heads(x):
        return x.reshape(len(x), -1, 64)

    xr, xw, xk, xv, xa, xg = (x + (previous - x) * p(f"x_{name}") for name in "rwkvag")
    r, k, v = xr @ p("receptance"), xk @ p("key"), xv @ p("value")
    decay = np.exp(-np.exp(-0.5) * sigmoid(p("w0") + np.tanh(xw @ p("w1")) @ p("w2")))
    rate = sigmoid(p("a0") + xa @ p("a1") @ p("a2"))
    if v_first is None:
        v_first = v
    else:
        v = v + (v_first - v) * sigmoid(p("v0") + xv @ p("v1") @ p("v2"))
    unit = heads(k * p("k_k"))
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    r, k, v = map(heads, (r, k * (1 + (rate - 1) * p("k_a")), v))
    removed = np.einsum("bhk,bhj,bhjv->bhkv", unit * heads(rate), unit, state, optimize=True)
    state = heads(decay)[..., None] * state - removed + k[..., None] * v[..., None, :]
    y = normalise(np.einsum("bhk,bhkv->bhv", r, state), att.ln_x, 64e-5)
    y += ((r * k * p("r_k")).sum(-1, keepdims=True) * v).reshape(y.shape)
    return (y * (sigmoid(xg @ p("g1")) @ p("g2"))) @ p("output"), state, v_first


def oracle(model, tokens, states):
    x, v_first, after = normalise(weights(model.emb.embedding)[tokens], model.ln0), None, []
    for block, state in zip(model.blocks, widen(states), strict=True):
        first = normalise(x, block.ln1)
        update, wkv, v_first = time_mix(block.att, first, state.time_shift, state.wkv, v_first)
        second = normalise(x := x + update, block.ln2)
        mixed = second + (state.channel_shift - second) * weights(block.ffn.x_k)
        x = x + np.maximum(mixed @ weights(block.ffn.key), 0) ** 2 @ weights(block.ffn.value)
        after.append(BlockState(first, wkv, second))
    return normalise(x, model.ln_out), after


def draw(model, rows, pool=None):
    rng = np.random.default_rng(rows)
    like = jax.eval_shape(lambda: model.empty_state(pool or rows))
    states = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), like)
    return rng.integers(0, model.config.vocab_size, rows, np.int32), states


def step(model, tokens, states, mask=None, reset=None, slots=None):
    mask, reset = jax.tree.map(lambda flags: flags[:, None], (mask, reset))
    features, states = model.features(tokens[:, None], states, mask, reset, slots=slots)
    return features[:, 0], states


def run(*arguments):
    return jax.device_get(compile_for(step, *arguments, targets=[TARGET])(*arguments))


def assert_matches(actual, expected):
    named = jax.tree.leaves_with_path(actual)
    for (path, x), reference in zip(named, jax.tree.leaves(expected), strict=True):
        assert_close(x, reference, BOUNDS["bfloat16"][0], jax.tree_util.keystr(path))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "quantize", "rows"),
    [
        ("bfloat16", False, 1),
        ("bfloat16", True, 3),
        ("float16", False, 16),
        ("float16", True, 17),
        ("bfloat16", False, 41),
        ("float16", False, 2),
        ("float16", False, 65),
        ("bfloat16", False, 150),
        ("bfloat16", True, 33),
    ],
)
def test_a_step(dtype, quantize, rows):
    if rows > 64 and not extension.has_hopper():
        pytest.skip("so many rows take sm_90")
    model = make(dtype, quantize)
    inputs = draw(model, rows)
    assert_matches(run(model, *inputs), oracle(model, *inputs))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the emulator can be another card")
@pytest.mark.parametrize("rows", [1, 17, 41])
def test_a_card_without_warpgroups_or_room_for_the_paths(rows, monkeypatch):
    monkeypatch.setenv("EMULATOR_SHARED_KIB", "99")
    inputs = draw(make(), rows)
    assert_matches(run(make(), *inputs), oracle(make(), *inputs))


@pytest.mark.sanitize
def test_blocks_share_the_mixes_of_a_wide_row():
    config = dataclasses.replace(SMALL, num_layers=1, width=1088, ffn_width=16)
    model = make.__wrapped__("bfloat16", True, config)
    inputs = draw(model, 2)
    assert_matches(run(model, *inputs), oracle(model, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quantize", "rows"), [(False, 1), (True, 2), (True, 16), (False, 64), (False, 256)]
)
@pytest.mark.parametrize(
    ("width", "ranks"), [(768, (64, 64, 32, 128)), (2560, (96, 96, 64, 320)), (4096, (192,) * 4)]
)
def test_released_sizes(width, ranks, quantize, rows):
    if rows > 64 and not extension.has_hopper():
        pytest.skip("so many rows take sm_90")
    sizes = dict(zip(RANKS, ranks, strict=True))
    config = Config(version=7, vocab_size=50, num_layers=2, width=width, **sizes)
    model = make.__wrapped__("bfloat16", quantize, config)
    inputs = draw(model, rows)
    first = run(model, *inputs)
    assert_matches(first, oracle(model, *inputs))
    jax.tree.map(np.testing.assert_array_equal, first, run(model, *inputs))


@pytest.mark.sanitize
@pytest.mark.parametrize("quantize", [False, True])
def test_rows_of_a_pool_keep_to_themselves(quantize):
    model = make("bfloat16", quantize)
    tokens, pool = draw(model, 5, pool=6)
    for x in jax.tree.leaves(pool):
        x[1:] = np.nan
    # A plain row, one with a reset, one whose state is NaN, an idle one and padding.
    slots, mask, reset = np.int32([0, 4, 2, -1, 3]), np.arange(5) != 4, np.arange(5) == 1
    features, after = run(model, tokens, pool, mask, reset, slots)

    before = jax.tree.map(lambda x: np.stack([x[0], 0 * x[0]]), pool)
    actual = features[:2], jax.tree.map(lambda x: x[[0, 4]], after)
    assert_matches(actual, oracle(model, tokens[:2], before))
    assert np.isnan(features[2]).all()
    assert not features[3:].any()
    assert all(np.isnan(x[[1, 3, 5]]).all() for x in jax.tree.leaves(after))
    alone, _ = run(model, tokens, pool, np.arange(5) == 0, reset, slots)
    np.testing.assert_array_equal(alone[0], features[0])


def test_padding_keeps_its_state_without_a_pool():
    model = make()
    tokens, states = draw(model, 2)
    _, after = run(model, tokens, states, np.array([False, True]))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x[0], y[0]), after, states)


def test_the_gradient_and_vmap_work():
    model = make()
    tokens, states = draw(model, 2)
    cotangent = np.random.default_rng(1).standard_normal((2, SMALL.width), np.float32)

    def both(model, states):
        gradient = jax.grad(lambda s: (step(model, tokens, s)[0] * cotangent).sum())(states)
        return gradient, jax.vmap(lambda ids: step(model, ids, states)[0])(tokens[None])[0]

    gradient, mapped = compile_for(both, model, states, targets=[TARGET])(model, states)
    assert_matches(mapped, oracle(model, tokens, states)[0])
    # Along the gradient, where rounding is small beside the slope.
    direction = widen(gradient)
    up, down = (
        oracle(model, tokens, jax.tree.map(lambda x, d, h=h: x + h * d, states, direction))[0]
        for h in (1e-6, -1e-6)
    )
    slope = sum(np.square(d).sum() for d in jax.tree.leaves(direction))
    assert slope == pytest.approx(((up - down) * cotangent).sum() / 2e-6, BOUNDS["bfloat16"][1])


def test_what_the_kernels_lack_runs_block_by_block():
    adapted = nnx.clone(make())
    training.add_lora(adapted, 2, rngs=nnx.Rngs(0))
    lacking = (adapted, 1), (make("float32"), 1), (make(), 257), (make("bfloat16", True), 65)
    for model, rows in lacking:
        assert TARGET not in str(jax.make_jaxpr(step)(model, *draw(model, rows)))
    assert TARGET in str(jax.make_jaxpr(step)(make(), *draw(make(), 64)))
