"""A model on a mesh: where its variables lie, and that it computes what one device does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from samples import cube

from jax_rwkv import checkpoint, sharding, training
from jax_rwkv.models import RWKV, Config

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses 8 host devices"),
]


def specs(model):
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): x[...].sharding.spec for path, x in flat}


def test_frozen_low_rank_and_8_bit_matrices_follow_their_layer(reference_dir):
    model = checkpoint.load(reference_dir / "checkpoints/random-v7.pth", quantize=True)
    training.add_lora(model, 2, rngs=nnx.Rngs(0))
    training.add_tuned_state(model)
    sharding.place(model, cube())
    found = specs(model)
    expected = {
        "emb.embedding": P("model", "fsdp"),
        "head.values": P("fsdp", "model"),
        "blocks.1.att.key.base.values": P("fsdp", "model"),
        "blocks.1.att.key.base.mx": P(),
        "blocks.1.att.key.lora_a": P("fsdp", None),
        "blocks.1.att.key.lora_b": P("fsdp", "model"),
        "blocks.1.ffn.value.base.values": P("model", "fsdp"),
        "blocks.1.ffn.value.lora_a": P("model", "fsdp"),
        "blocks.1.att.w2": P("fsdp", "model"),
        "blocks.1.att.r_k": P(),
        "blocks.1.att.tuned_state": P(),
    }
    assert {name: found[name] for name in expected} == expected


def test_matrices_without_names_are_split_where_they_divide():
    layers = nnx.Sequential(*(nnx.Linear(*s, rngs=nnx.Rngs(0)) for s in [(4, 3), (3, 4), (3, 3)]))
    sharding.place(layers, cube())
    found = [specs(layer)["kernel"] for layer in layers.layers]
    assert found == [P("fsdp", None), P(None, "fsdp"), P(None, None)]


def test_a_new_model_has_the_same_values_on_a_mesh():
    config = Config(version=4, vocab_size=16, num_layers=2, width=16)
    whole, split = (RWKV(config, mesh=mesh, rngs=nnx.Rngs(0)) for mesh in (None, cube()))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(whole), nnx.state(split))
    matrices = [x for x in jax.tree.leaves(split) if x.ndim == 2]
    assert {x.size // x.addressable_data(0).size for x in matrices} == {4}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("random-v7", AxisType.Auto), ("random-v7", AxisType.Explicit), ("tiny-v6", AxisType.Auto)],
)
def test_a_split_model_gives_the_official_logits(reference_dir, name, kind):
    model = checkpoint.load(reference_dir / "checkpoints" / f"{name}.pth", jnp.float32)
    expected, mesh = np.load(reference_dir / f"{name}.npz"), cube(kind)
    sharding.place(model, mesh)
    tokens = np.tile(expected["tokens"][:8], (4, 1))
    tokens = jax.device_put(tokens, NamedSharding(mesh, P(("data", "fsdp"))))
    logits, _ = jax.jit(RWKV.__call__)(model, tokens)
    np.testing.assert_allclose(np.asarray(logits)[3], expected["logits"][:8], atol=2e-4)


def test_a_mesh_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"data=3,fsdp=2,model=1 must multiply to .* 8"):
        sharding.make_mesh(data=3, fsdp=2)
    with pytest.raises(ValueError, match=r"among data, fsdp, model; got \('x',\)"):
        sharding.place(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jax.make_mesh((8,), ("x",)))
