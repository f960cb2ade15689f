"""`training.evaluate`, against each document in a call of its own."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from samples import cube

from jax_rwkv import checkpoint, sharding, tokenizer, training

pytestmark = pytest.mark.usefixtures("quick_compilation")

TEXTS = ["short", "a text that is a good deal longer than a row, with é and 한국어", "x", "the end"]


@pytest.mark.parametrize(
    ("tuned", "kind"), [(False, None), (True, None), (False, AxisType.Explicit)]
)
def test_whole_documents_score_as_in_separate_calls(reference_dir, tmp_path, tuned, kind):
    if kind and jax.default_backend() != "cpu":
        pytest.skip("uses 8 host devices")
    path = reference_dir / "checkpoints/random-v4.pth"
    model = checkpoint.load(path, jnp.float32, implementation="reference")
    if tuned:
        training.add_tuned_state(model)
        model.blocks[0].att.tuned_state[...] += 2
    rows = np.array([list(b"\0" + text.encode().ljust(80, b"\0")) for text in TEXTS])
    logits = np.asarray(jax.jit(lambda model: model(rows[:, :-1])[0])(model), np.float64)
    targets = np.take_along_axis(logits, rows[:, 1:, None], -1)[..., 0]
    losses = (np.log(np.exp(logits).sum(-1)) - targets)[rows[:, 1:] > 0]

    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    if kind:
        sharding.place(model, cube(kind))
    result = training.evaluate(
        model, tmp_path / "a.jsonl", tokenizer.load("bytes"), batch_size=2, sequence_length=16
    )
    assert result.tokens == result.bytes == len("".join(TEXTS).encode())
    assert result.loss == pytest.approx(losses.mean(), 1e-5)
    assert result.perplexity == pytest.approx(np.exp(losses.mean()), 1e-4)
    assert result.bits_per_byte == pytest.approx(losses.mean() / np.log(2), 1e-5)
