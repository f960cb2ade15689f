"""The layers on their own, as parts of someone else's network."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import checkpoint, nn
from jax_rwkv.models import Config
from jax_rwkv.ops.squared_relu import squared_relu

pytestmark = pytest.mark.usefixtures("quick_compilation")

VERSIONS = {4: nn.rwkv4, 5: nn.rwkv5, 6: nn.rwkv6, 7: nn.rwkv7}


@functools.cache
def block(version, **options):
    sizes = {} if version == 4 else {"head_size": 32}
    return VERSIONS[version].Block(64, rngs=nnx.Rngs(0), **sizes, **options)


@pytest.mark.parametrize("name", ["random-v4", "random-v7"])
def test_a_network_of_mixes_and_blocks_gives_the_official_logits(reference_dir, name):
    path = reference_dir / "checkpoints" / f"{name}.pth"
    model = checkpoint.load(path, jnp.float32, implementation="reference")
    expected = np.load(reference_dir / f"{name}.npz")
    mask = ~np.isin(np.arange(42), [0, 9])[None]

    def network(model):
        first, *others = model.blocks
        x = model.ln0(model.emb(expected["tokens"][None]))
        x = jnp.full((1, 42, x.shape[2]), jnp.nan).at[mask].set(x[0])
        update, _, *v_first = first.att(first.ln1(x), mask=mask)
        x += update
        x += first.ffn(first.ln2(x), mask=mask)[0]
        for other in others:
            x, *_ = other(x, mask=mask, **({"v_first": v_first[0]} if v_first else {}))
        return model.head(model.ln_out(x)), x

    logits, x = jax.jit(network)(model)
    np.testing.assert_allclose(logits[mask], expected["logits"], atol=1e-4)
    assert not np.any(x[~mask])


@pytest.mark.parametrize("version", [4, 5, 6])
def test_nan_in_padding_reaches_no_gradient(version):
    layer = jax.tree.map(lambda p: np.asarray(p) + 0.1, block(version, implementation="reference"))
    mask = np.array([[True, False, True, True]])
    x = np.random.default_rng(0).standard_normal((1, 4, 64), np.float32)
    x[~mask] = np.nan
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x, mask=mask)[0].sum(), (0, 1)))
    of_layer, of_x = gradient(layer, x)
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(of_layer))
    assert np.any(of_layer.att.time_decay[...])
    assert not np.any(of_x[~mask])


@pytest.mark.parametrize("version", [4, 5, 6])
def test_initial_vectors_follow_the_official_formulas(version):
    made, down, up = block(version, layer=1, num_layers=4), 0.75, 1 / 3
    for c in (0, 1, 2, 63):
        f, curve, zigzag = c / 64, (c / 63) ** (0.7 + 1.3 * up), (c + 1) % 3 - 1
        shares = {"k": f**down, "v": f**down + 0.3 * up, "r": f ** (down / 2)}
        if version == 4:
            expected = {"time_decay": -5 + 8 * curve, "time_first": np.log(0.3) + zigzag / 2}
        else:
            expected = {"time_decay": -6 + 5 * curve, "time_faaaa": up * (1 - c / 63) + zigzag / 10}
            shares["g"] = shares["r"]
        if version == 6:
            shares["x"] = shares["w"] = shares["k"]
            expected |= {f"time_maa_{name}": 1 - share for name, share in shares.items()}
        else:
            expected |= {f"time_mix_{name}": share for name, share in shares.items()}
        actual = {name: np.ravel(getattr(made.att, name)[...])[c] for name in expected}
        assert actual == pytest.approx(expected, abs=1e-6)
    assert not np.any(made.att.output.kernel[...])
    assert not np.any(made.ffn.value.kernel[...])


@pytest.mark.parametrize(
    ("version", "width", "sizes"),
    [
        (4, 768, (None, 3072, None, None)),
        (5, 768, (64, 2688, None, None)),
        (6, 4096, (64, 14336, 64, 128)),
    ],
)
def test_official_sizes(version, width, sizes):
    config = Config(version=version, vocab_size=2, num_layers=1, width=width)
    assert (config.head_size, config.ffn_width, config.mix_rank, config.decay_rank) == sizes


def test_outputs_take_the_documented_dtypes():
    made = nnx.eval_shape(lambda: nn.rwkv6.Block(64, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    x = np.zeros((2, 3, 64), np.float16)
    results = jax.eval_shape(lambda made: (made(x), made.att(x), made.ffn(x)), made)
    assert [y.dtype for y, _ in results] == [jnp.float16, jnp.bfloat16, jnp.bfloat16]
    assert {s.dtype.name for _, state in results for s in jax.tree.leaves(state)} == {"float32"}


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"x": np.zeros((3, 64))}, ValueError, r"x must be \[B, T, 64\]; got \(3, 64\)"),
        ({"x": np.zeros((1, 3, 64), int)}, TypeError, "x must be floating-point; got int64"),
        ({"mask": np.ones((1, 3))}, TypeError, "mask must be bool"),
        ({"state": np.zeros(3)}, TypeError, "state must be a BlockState; got ndarray"),
        ({"v_first": np.zeros((1, 1, 64))}, ValueError, r"v_first must be \(1, 3, 64\)"),
    ],
)
def test_bad_calls(arguments, kind, message):
    with pytest.raises(kind, match=f"rwkv7.Block: {message}"):
        block(7)(**{"x": np.zeros((1, 3, 64), np.float32)} | arguments)


def test_bad_sizes():
    with pytest.raises(ValueError, match="head_size does not apply; the optional sizes are: ffn"):
        nn.rwkv6.ChannelMix(64, head_size=32, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layer must be in 0\.\.0; got 1"):
        nn.rwkv7.TimeMix(64, layer=1, rngs=nnx.Rngs(0))


def test_the_manual_s_linen_example():
    page = (Path(__file__).parents[2] / "docs" / "layers.md").read_text("utf-8")
    names = {"__name__": __name__}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)
    assert names["scores"].shape == (2, 3)
    assert names["variables"]["params"]["rwkv"]["att"]["time_faaaa"].shape == (2, 32)


def test_the_squared_relu_has_two_derivatives():
    x = jnp.array([-2.0, 0.0, 1e-3, 3.0])
    first = jax.grad(squared_relu)
    np.testing.assert_allclose(jax.vmap(first)(x), [0, 0, 2e-3, 6], 1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(first))(x), [0, 0, 2, 2], 1e-6)


@pytest.mark.parametrize(("version", "gain"), [(4, 2), (5, 1), (6, 1)])
def test_initial_channel_mixes_follow_the_official_trainer(version, gain):
    ffn = block(version, layer=1, num_layers=4).ffn
    key = np.asarray(ffn.key.kernel[...], np.float64)
    np.testing.assert_allclose(key @ key.T, gain**2 * np.eye(64), atol=1e-5)
    if version == 6:
        for share in (ffn.time_maa_k, ffn.time_maa_r):
            np.testing.assert_allclose(share[...], 1 - (np.arange(64) / 64) ** 0.75**3, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_later_rwkv7_layer_warns_without_v_first():
    later, x = block(7, layer=1, num_layers=4), np.zeros((1, 1, 64), np.float32)
    for layer in (later, later.att):
        with pytest.warns(UserWarning, match="not layer 0, but without v_first"):
            jax.eval_shape(lambda layer: layer(x), layer)
    jax.eval_shape(lambda first, later: later(x, v_first=first(x)[2]), block(7), later)


def test_a_hyper_connection_around_a_block_warns():
    with pytest.warns(UserWarning, match="rwkv7.Block adds its input.*residual is doubled"):
        nn.HyperConnection(block(7), 64, rngs=nnx.Rngs(0))
