"""Deep RWKV-4 to 6 models reach values that float16 cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint.helpers import tensors_of, write
from flax import nnx

from jax_rwkv import checkpoint, nn

pytestmark = pytest.mark.usefixtures("quick_compilation")

LARGEST = float(np.finfo(np.float16).max)
TOKENS = np.arange(97, 109)[None]


def enlarged(reference_dir, name, folder):
    """Two blocks. Each mix of the second adds far more than 65,504 to the residual stream."""
    tensors = tensors_of(reference_dir / "checkpoints" / f"{name}.pth")
    kept = ("blocks.0.", "blocks.1.", "emb", "head", "ln_out")
    tensors = {name: np.float32(x) for name, x in tensors.items() if name.startswith(kept)}
    for matrix in ("att.output", "ffn.value"):
        weight = tensors[f"blocks.1.{matrix}.weight"]
        weight *= 0.9 * LARGEST / np.abs(weight).max()
    for matrix, factor in (("att.value", 8), ("att.gate", 8), ("ffn.key", 4)):
        tensors.get(f"blocks.1.{matrix}.weight", np.ones(1))[...] *= factor
    if "blocks.0.att.gate.weight" in tensors:  # Its WKV op's result passes 65,504 too.
        for matrix in ("receptance", "key", "value"):
            tensors[f"blocks.0.att.{matrix}.weight"] *= 128
    return write(tensors, folder / "model.pth")


@pytest.mark.parametrize(
    ("name", "quantize"), [("random-v4", True), ("tiny-v5.2", False), ("tiny-v6", False)]
)
def test_float16_is_right_where_the_residual_is_out_of_range(
    reference_dir, tmp_path, name, quantize
):
    path = enlarged(reference_dir, name, tmp_path)
    wide, narrow = (
        checkpoint.load(path, dtype, quantize, implementation="reference")
        for dtype in (jnp.float32, jnp.float16)
    )

    @jax.jit
    def updates_and_logits(model):
        x, block = model.blocks[0](model.ln0(model.emb(TOKENS)))[0], model.blocks[1]
        return block.att(block.ln1(x))[0], block.ffn(block.ln2(x))[0], model(TOKENS)[0]

    *updates, expected = updates_and_logits(wide)
    assert all(np.abs(update).max() > LARGEST for update in updates)
    logits, _ = jax.jit(lambda model: model(TOKENS))(narrow)
    assert np.linalg.norm(logits - expected) < 5e-3 * np.linalg.norm(expected)


def test_a_lora_term_may_be_out_of_range_too():
    mix = nn.rwkv4.ChannelMix(8, dtype=jnp.float16, rngs=nnx.Rngs(0))
    layer = nn.LoRALinear(mix.value, 1, nnx.Rngs(0), alpha=4)
    layer.lora_a[...], layer.lora_b[...] = jnp.ones((32, 1)), jnp.full((1, 8), 1000.0)
    np.testing.assert_array_equal(layer(jnp.ones((1, 32), jnp.float16)), np.full((1, 8), 128_000))


def test_a_mix_on_its_own_gives_its_dtype():
    block = nnx.eval_shape(lambda: nn.rwkv5.Block(64, dtype=jnp.float16, rngs=nnx.Rngs(0)))
    x = np.zeros((1, 2, 64), np.float32)
    results = jax.eval_shape(lambda block: [f(x)[0] for f in (block, block.att, block.ffn)], block)
    assert [y.dtype for y in results] == [jnp.float32, jnp.float16, jnp.float16]
