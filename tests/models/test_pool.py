"""A model on a pool of states, against the official runtime's logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import checkpoint
from jax_rwkv.models import RWKV, Config

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", ["random-v4", "tiny-v5.2", "tiny-v6", "random-v7"])
def test_a_row_reads_and_writes_only_its_slot(reference_dir, name):
    path = reference_dir / "checkpoints" / f"{name}.pth"
    model = checkpoint.load(path, jnp.float32, implementation="cuda")
    expected = np.load(reference_dir / f"{name}.npz")
    call = jax.jit(lambda model, *inputs, slots: model(*inputs, slots=slots))
    pool = jax.tree.map(lambda x: np.full_like(x, np.nan), model.empty_state(4))

    # The text moves from row to row, beside an idle row and one that is all padding.
    for row, piece in enumerate([slice(0, 5), slice(5, 6), slice(6, 7)]):
        tokens = np.tile(expected["tokens"][piece], (3, 1))
        slots = np.roll(np.int32([2, -1, 0]), row)
        mask, reset = np.broadcast_to(slots[:, None] != 0, tokens.shape), tokens < 0
        reset[:, 0] = row == 0
        logits, pool = call(model, tokens, pool, mask, reset, slots=slots)
        np.testing.assert_allclose(logits[row], expected["logits"][piece], atol=1e-4)
        assert not np.delete(np.asarray(logits), row, 0).any()
    assert all(np.isnan(np.delete(np.asarray(x), 2, 0)).all() for x in jax.tree.leaves(pool))


@pytest.mark.parametrize(
    ("change", "slots", "message"),
    [
        (lambda pool: None, [0, 1], "with slots, state must be a pool"),
        (lambda pool: pool, [1, 1], "slots must be distinct"),
        (lambda pool: pool, [1], r"slots must be \[B\] = \(2,\) to match tokens"),
        (lambda pool: [pool[0]._replace(wkv=pool[0].wkv[:1])], [0, 1], r"wkv must be \(3, 1, 8, 8"),
    ],
)
def test_bad_calls(change, slots, message):
    config = Config(version=7, vocab_size=8, num_layers=1, width=8, head_size=8)
    model = nnx.eval_shape(lambda: RWKV(config, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=message):
        model(np.zeros((2, 1), int), change(model.empty_state(3)), slots=np.array(slots))
