"""LoRA and tuned states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jax_rwkv import checkpoint, nn, training
from training.bigram import Bigram

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("quantize", [False, True])
def test_lora_is_merged_on_save(reference_dir, tmp_path, quantize):
    model = checkpoint.load(reference_dir / "checkpoints/random-v4.pth", jnp.float32, quantize)
    tokens = np.load(reference_dir / "random-v4.npz")["tokens"][None]
    before, _ = model(tokens)
    adapters = nnx.state(model, training.add_lora(model, 2, rngs=nnx.Rngs(0)))
    assert len(jax.tree.leaves(adapters)) == 3 * 7 * 2
    np.testing.assert_allclose(model(tokens)[0], before, atol=1e-5)

    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda p: jnp.float32(rng.normal(0, 0.2, p.shape)), adapters))
    checkpoint.save(model, tmp_path / "merged.pth")
    adapted, _ = model(tokens)
    assert np.abs(adapted - before).max() > 0.1
    merged = checkpoint.load(tmp_path / "merged.pth", jnp.float32)
    np.testing.assert_allclose(merged(tokens)[0], adapted, atol=1e-4)
    with pytest.raises(ValueError, match="has adapters already"):
        training.add_lora(model, 2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("name", "tensor", "wkv_of"),
    [
        ("random-v4", "tuned_state", lambda x: np.stack([x[0], np.ones_like(x[0]), x[1]])),
        ("tiny-v6", "time_state", lambda x: x.transpose(0, 2, 1)),
        ("random-v7", "time_state", lambda x: x.mT),
    ],
)
def test_a_tuned_state_is_saved_exactly_and_starts_each_row(
    reference_dir, tmp_path, name, tensor, wkv_of
):
    model = checkpoint.load(reference_dir / "checkpoints" / f"{name}.pth")
    tuned = nnx.state(model, training.add_tuned_state(model))
    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda p: rng.standard_normal(p.shape, np.float32), tuned))
    checkpoint.save(model, tmp_path / "tuned.safetensors")
    stored = safetensors.numpy.load_file(tmp_path / "tuned.safetensors")[f"blocks.1.att.{tensor}"]
    state = checkpoint.load(tmp_path).initial_state(2)
    np.testing.assert_array_equal(state[1].wkv, [wkv_of(stored)] * 2, strict=True)
    jax.tree.map(np.testing.assert_array_equal, state, model.initial_state(2))


def test_adapters_find_their_layers_in_any_network():
    network, rngs = Bigram(), nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"has no nnx\.Linear but its head"):
        training.add_lora(network, 2, rngs=rngs)
    with pytest.raises(ValueError, match="has no TimeMix"):
        training.add_tuned_state(network)
    network.layers = nnx.List([nnx.Linear(4, 6, rngs=rngs), nn.rwkv4.TimeMix(4, rngs=rngs)])
    lora = nnx.to_flat_state(nnx.state(network, training.add_lora(network, 2, rngs=rngs)))
    mix = [("layers", 1, name) for name in ("key", "output", "receptance", "value")]
    assert sorted({path[:-1] for path, _ in lora}) == [("layers", 0), *mix]
    training.add_tuned_state(network)
    assert (network.layers[1].initial_state(3).wkv[:, 1] == 1).all()
    with pytest.raises(TypeError, match="got Linear, which lacks features"):
        training.add_lora(network.head, 2, rngs=rngs)
