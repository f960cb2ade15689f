"""What training is made of: text, batches and the optimiser."""

import codecs

import jax
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import training
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training._optimizer import schedule
from jax_rwkv.training._text import random_batches, read_corpus, read_standard_library

TEXT = "first line\n\n\tsecond: 한국어 🙂\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, mark, encoding, line_end):
    (tmp_path / "text").write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_corpus(tmp_path / "text").tokens.tobytes() == b"\0" + TEXT.encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", codecs.BOM_UTF8 + b" \r\n", "a.txt is empty"),
        ("a.txt", "café au lait".encode("latin-1"), "not valid UTF-8 at byte 3"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is binary"),
        ("a.bin", np.arange(200, dtype=np.uint16).tobytes(), "a.bin is binary"),
        ("a.bin", bytes(100), "a.bin is binary"),
        ("a.jsonl", b'{"text": "a"}', "JSON Lines"),
    ],
)
def test_files_that_are_not_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_corpus(tmp_path / name)
    with pytest.raises(ValueError, match=f"holds no text: .*{message}"):
        read_corpus(tmp_path)


def test_a_folder_is_read_in_order_and_reports_what_it_skips(tmp_path):
    files = {"b": b"two", "a": b"one", "in/c": b"three", ".git/d": b"no", ".e": b"no", "f": b"\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "in" / "loop").symlink_to(tmp_path)
    corpus = read_corpus(tmp_path)
    assert corpus.tokens.tobytes() == b"\0one\0two\0three"
    assert corpus.num_files == 3
    assert [reason.split()[0] for reason in corpus.skipped] == [str(tmp_path / "f")]


def test_the_standard_library_is_found():
    text = read_standard_library().tokens.tobytes()
    assert len(text) > 2_000_000
    assert b"class ArgumentParser" in text


def test_batches_reach_every_window_and_follow_the_seed():
    first, again, other = (next(random_batches(np.arange(10), 99, 7, seed)) for seed in (0, 0, 1))
    assert {tuple(row) for row in first} == {tuple(range(start, start + 8)) for start in range(3)}
    assert (first == again).all()
    assert (first != other).any()


def test_schedule_warms_up_then_falls_to_a_tenth():
    rates = [schedule(1.0, steps=11, warmup_steps=4)(step) for step in (0, 4, 7, 10)]
    np.testing.assert_allclose(rates, [0.2, 1, 0.55, 0.1], rtol=1e-6)
    assert schedule(1.0, steps=1, warmup_steps=0)(0) == 1


def test_the_optimiser_follows_a_float64_loop():
    config = Config(version=7, vocab_size=8, num_layers=1, width=8, head_size=4)
    model = nnx.eval_shape(lambda: RWKV(config, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)

    def draw(scale):
        shapes = nnx.state(model, nnx.Param)
        return jax.tree.map(lambda p: scale * rng.standard_normal(p.shape, np.float32), shapes)

    def by_name(state):
        flat = nnx.to_flat_state(state)
        return {".".join(map(str, path)): np.asarray(p[...], np.float64) for path, p in flat}

    recipe, parameters = training.optimizer(0.01), draw(1)
    moments, update, expected = recipe.init(parameters), jax.jit(recipe.update), by_name(parameters)
    decayed = {"emb.embedding", "head.kernel"} | {
        f"blocks.0.{name}.kernel"
        for name in ("att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value")
    }
    m, v = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for t, scale in enumerate([1e-10, 10, 1e-3], start=1):  # Below the usual eps; clipped; plain.
        gradients = draw(scale)
        updates, moments = update(gradients, moments, parameters)
        parameters = jax.tree.map(np.add, parameters, updates)
        norm = np.sqrt(sum(np.sum(g**2) for g in by_name(gradients).values()))
        for name, g in by_name(gradients).items():
            m[name] = 0.9 * m[name] + 0.1 * g / max(norm, 1)
            v[name] = 0.99 * v[name] + 0.01 * (g / max(norm, 1)) ** 2
            adam = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.99**t)) + 1e-18)
            rate = 0.02 if name == "blocks.0.att.w0" else 0.01
            expected[name] -= rate * (adam + 0.1 * expected[name] * (name in decayed))
    for name, actual in by_name(parameters).items():
        np.testing.assert_allclose(actual, expected[name], atol=2e-6, err_msg=name)
