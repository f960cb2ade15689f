"""What training is made of: text, batches, the loss, adapters and the optimiser."""

import codecs
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jax_rwkv import checkpoint, tokenizer, training
from jax_rwkv.data._batches import Batches, hold_out
from jax_rwkv.data._text import read_corpus, read_standard_library, tokenize
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training._optimizer import schedule

pytestmark = pytest.mark.usefixtures("quick_compilation")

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
    assert read_corpus(tmp_path / "text").documents == [TEXT]

    documents = [TEXT, "a\u2028b\r\n"]
    first, second = (json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in documents)
    lines = f'\n{first}\n \n{{"text": ""}}\n\ufeff{second} '
    for name in ("a.jsonl", "a.jsonl.txt"):
        (tmp_path / name).write_bytes(mark + lines.replace("\n", line_end).encode(encoding))
        assert read_corpus(tmp_path / name).documents == documents


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "it is not JSON .Unterminated string"),
        (b'["text"]', "it is not an object"),
        (b'{"Text": "a", "id": 1}', 'it has no "text", only "Text", "id"'),
        (b'{"text": null}', 'its "text" is null, not a string'),
        (b'{"text": "\\ud83d"}', 'its "text" holds .*ud83d", which is not a character'),
        (b'{"text": "caf\xe9"}', "it is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b"\r\n")
    (tmp_path / "b.txt").write_text("A good file does not excuse it.")
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: {message}"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", codecs.BOM_UTF8 + b" \r\n", "a.txt is empty"),
        ("a.txt", "café au lait".encode("latin-1"), "not valid UTF-8 at byte 3"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is binary"),
        ("a.bin", np.arange(200, dtype=np.uint16).tobytes(), "a.bin is binary"),
        ("a.bin", bytes(100), "a.bin is binary"),
        ("a.json", b'[{"text": "a"}]', "a.json is not JSON Lines"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl is empty"),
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
    assert tokenize(corpus.documents, tokenizer.load("bytes")).tobytes() == b"\0one\0two\0three"
    assert corpus.num_files == 3
    assert [reason.split()[0] for reason in corpus.skipped] == [str(tmp_path / "f")]


def test_the_standard_library_is_found():
    text = "".join(read_standard_library().documents)
    assert len(text) > 2_000_000
    assert "class ArgumentParser" in text


STREAM = np.array([0, 1, 2, 0, 3, 4, 5, 6, 7, 8, 0, 9])


@pytest.mark.parametrize(
    ("packed", "rows"),
    [
        (True, [(0, 1, 2, 0, 3), (0, 3, 4, 5, 6), (6, 7, 8, 0, 9), (0, 9, -1, -1, -1)]),
        (False, [(0, 1, 2, 0, -1), (0, 3, 4, 5, 6), (6, 7, 8, 0, -1), (0, 9, -1, -1, -1)]),
    ],
)
def test_rows_start_with_their_documents_and_follow_the_seed(packed, rows):
    batches = Batches(STREAM, 99, 4, packed)
    assert set(map(tuple, batches.random(0, 0))) == set(rows)
    assert (batches.random(0, 1) == Batches(STREAM, 99, 4, packed).random(0, 1)).all()
    assert len({batches.random(*draw).tobytes() for draw in [(0, 0), (0, 1), (1, 0)]}) == 3
    targets = np.concatenate(list(Batches(STREAM, 3, 4, packed).in_order()))[:, 1:]
    assert targets[targets >= 0].tolist() == STREAM[1:].tolist()


@pytest.mark.parametrize(("count", "cut"), [(2, 10), (4, 7), (7, 3)])
def test_held_out_targets_are_not_learned(count, cut):
    learned, held_out = hold_out(STREAM, count)
    assert (learned.tolist(), held_out.tolist()) == (
        STREAM[: cut + 1].tolist(),
        STREAM[cut:].tolist(),
    )


def test_the_loss_of_packed_rows_is_that_of_the_official_logits(reference_dir):
    model = checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", jnp.float32)
    expected = np.load(reference_dir / "random-v4.npz")
    text, logits = expected["tokens"], expected["logits"].astype(np.float64)
    # With the text's first token renamed to 0, each of its prefixes is a document.
    names = np.arange(256)
    names[[0, text[0]]] = text[0], 0
    model.emb.embedding[...] = model.emb.embedding[...][names]
    model.head.kernel[...] = model.head.kernel[...][:, names]
    places = np.array([[*range(9), *range(3), *range(11)], [*range(14), *[-1] * 9]])
    losses = [
        np.log(np.exp(logits[before]).sum()) - logits[before, text[after]]
        for row in places
        for before, after in itertools.pairwise(row)
        if after >= 0
    ]
    loss = jax.jit(training.loss)(model, np.where(places < 0, -1, names[text[places]]))
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_the_loss_takes_ids_in_a_dtype_narrower_than_the_vocabulary():
    config = Config(version=4, vocab_size=600, num_layers=1, width=8)
    model = RWKV(config, implementation="reference", rngs=nnx.Rngs(0))
    tokens = np.array([[3, 200, 7, 255, 9]], np.uint8)
    logits = np.asarray(jax.jit(lambda model: model(tokens[:, :-1])[0])(model)[0], np.float64)
    losses = np.log(np.exp(logits).sum(-1)) - logits[range(4), tokens[0, 1:]]
    assert jax.jit(training.loss)(model, tokens) == pytest.approx(losses.mean(), rel=1e-5)


def test_the_loss_never_holds_all_the_logits():
    config = Config(version=4, vocab_size=65536, num_layers=1, width=8)
    model = nnx.eval_shape(lambda: RWKV(config, implementation="reference", rngs=nnx.Rngs(0)))
    tokens = jax.ShapeDtypeStruct((16, 4097), jnp.int32)
    compiled = jax.jit(jax.grad(training.loss)).lower(model, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 4096 * 65536 * 4 / 3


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
