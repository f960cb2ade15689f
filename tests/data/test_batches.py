"""Rows to learn from and rows to measure on."""

import collections
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

from jax_rwkv import data, tokenizer
from jax_rwkv.data import _dataset

BYTES = tokenizer.load("bytes")


def texts_of(lengths):
    rng = np.random.default_rng(0)
    return [bytes(rng.integers(97, 123, n).tolist()).decode() for n in lengths]


def question(text, answer="A"):
    return {"instruction": text, "output": answer}


def predictions(batches, carry=False):
    """For each learned target: what the model has seen since its last reset, then the target."""
    found, seen = [], collections.defaultdict(str)
    for tokens, weights, resets in batches:
        if not carry:
            seen.clear()
        for row, t in np.ndindex(weights.shape):
            seen[row] = ("" if resets[row, t] else seen[row]) + chr(tokens[row, t])
            if weights[row, t]:
                found.append(seen[row] + chr(tokens[row, t + 1]))
    return collections.Counter(found)


def prefixes(text, start=1):
    return collections.Counter(text[: end + 1] for end in range(start, len(text)))


def total(counters):
    return sum(counters, collections.Counter())


def epoch(loader):
    return list(itertools.islice(loader, loader.steps_per_epoch))


def test_no_record_loses_its_end(write):
    texts = texts_of([48] * 3000)
    loader = data.Loader(data.load(write(texts), BYTES), 8, 64)
    rows = [bytes(row[1:50].tolist()) for batch in epoch(loader) for row in batch.tokens]
    assert sorted(rows) == sorted(f"{text}\0".encode() for text in texts)
    assert loader.too_long == 0


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_each_epoch_learns_each_target_once(write, monkeypatch, packed, batch_size):
    monkeypatch.setattr(_dataset, "WINDOW", 16)
    texts = texts_of([*range(1, 67), 1, 1, 2, 3, 200])
    chats = [question(text) for text in texts_of(range(1, 14))]
    dataset = data.load(write(chats[:5] + texts + chats[5:]), BYTES)
    loader = data.Loader(dataset, batch_size, 32, packed=packed)
    parts = [f"\0{text}\0"[at : at + 33] for text in texts for at in range(0, len(text) + 1, 32)]
    spelled = [f"User: {chat['instruction']}\n\nAssistant: A\n\n\0" for chat in chats]
    fitting = [prefixes(text, len(text) - 5) for text in spelled if len(text) <= 33]
    first, second = epoch(loader), epoch(loader)
    assert predictions(first) == predictions(second) == total([*map(prefixes, parts), *fitting])
    assert not np.array_equal([b.tokens for b in first], [b.tokens for b in second])
    assert all(batch.weights.any() for batch in first)
    assert loader.too_long == 36 + 3
    assert "36 text(s) longer than a row are split; 3 chat(s) too long" in loader.describe()
    if not packed:
        assert not any((batch.resets * batch.weights).any() for batch in first)


def test_packing_fills_the_rows(write):
    lengths = np.random.default_rng(0).integers(10, 400, 2000)
    loader = data.Loader(data.load(write(texts_of(lengths)), BYTES), 1, 512)
    assert loader.steps_per_epoch < 1.02 * (lengths + 2).sum() / 513


def test_shares_positions_and_seeds(write):
    dataset = data.load(write(texts_of(range(1, 40))), BYTES)
    whole = data.Loader(dataset, 5, 16, seed=3)
    earlier = list(itertools.islice(whole, 9))
    position = json.loads(json.dumps(whole.position))
    later = list(itertools.islice(whole, 20))
    for count in (1, 2, 4):
        shares = [data.Loader(dataset, 5, 16, seed=3, share=(i, count)) for i in range(count)]
        for place, batches in [(position, later), ({"step": 0}, earlier)]:
            for share in shares:
                share.seek(place)
            for expected in batches:
                fields = list(map(np.concatenate, zip(*map(next, shares), strict=True)))
                np.testing.assert_equal([field[:5] for field in fields], list(expected))
                assert not fields[1][5:].any()
    whole.seek({"step": whole.steps_per_epoch})
    assert not np.array_equal(next(data.Loader(dataset, 5, 16, seed=4)).tokens, next(whole).tokens)


def test_a_preview_marks_what_is_learned(write):
    dataset = data.load(write([question("x" * 99), question("Q")]), BYTES)
    assert data.Loader(dataset, 1, 32).preview() == r"User: Q\n\nAssistant:[[ A\n\n<0>]]"
    assert data.Loader(dataset, 1, 32, loss_on="all").preview().startswith("U[[ser: Q")
    assert BYTES.decode(dataset.opening(4)) == f"User: {'x' * 99}\n\nAssistant:"
    with pytest.raises(ValueError, match=r"No chat .* fits in a row of 8 .* length of 121"):
        data.Loader(dataset, 1, 8)
    dataset = data.load(write(["é text"]), BYTES)
    assert data.Loader(dataset, 1, 32).preview() == "<0>[[é text<0>]]"
    assert BYTES.decode(dataset.opening(4)) == "\0é "


@pytest.mark.parametrize("packed", [True, False])
def test_evaluation_scores_each_token_after_its_whole_document(write, packed):
    texts = texts_of([3, 100, 7, 8, 9, 15, 16, 17, 1, 1, 40, 2])
    dataset = data.load(write([*texts, question("x" * 30)]), BYTES)
    chat = f"User: {'x' * 30}\n\nAssistant: A\n\n"
    expected = total([*(prefixes(f"\0{text}") for text in texts), prefixes(chat, len(chat) - 4)])
    assert predictions(data.whole_documents(dataset, 3, 16, packed=packed), carry=True) == expected
    shares = [list(data.whole_documents(dataset, 3, 16, share=(i, 2))) for i in range(2)]
    assert len(shares[0]) == len(shares[1])
    assert total(predictions(share, carry=True) for share in shares) == expected


def test_balanced_evaluation_keeps_all_rows_busy(write):
    (text,) = texts_of([127])
    batches = list(data.whole_documents(data.load(write([text]), BYTES), 4, 16, balanced=True))
    assert len(batches) == 2
    parts = (f"\0{text}"[at : at + 33] for at in range(0, 127, 32))
    assert predictions(batches, carry=True) == total(map(prefixes, parts))


def test_bytes_are_counted_whatever_the_tokens(write, world):
    source = write(["é🙂𐍈" * 20_000, question("Q", "好")])
    for chosen in (BYTES, world):
        assert data.count_bytes(data.load(source, chosen)) == 200_000 + len(" 好\n\n".encode())


@pytest.mark.parametrize(
    ("records", "length", "fraction", "learned", "held_out"),
    [
        (["ab", "cdefgh", "i"], 4, 0.15, "abcdefgh", "i"),
        (["ab", "cdefghij", "k"], 4, 0.4, "abcdefg", "hijk"),
        (["ab", "cdefghij", "k"], 16, 0.4, "abcdefghij", "k"),
        (["ab", "cdefgh", "i"], 4, 0.6, "ab", "cdefghi"),
        (["abcdefghi"], 4, 0.3, "abcdefg", "hi"),
        (["abcdefghi"], 16, 0.3, "abcdefghi", None),
        (["ab", "c"], 4, 0, "abc", None),
        ([question("Q", "A"), question("Q" * 50, "B")], 4, 0.1, " A\n\n", " B\n\n"),
    ],
)
def test_held_out_targets_are_not_learned(write, records, length, fraction, learned, held_out):
    def targets(part):
        batches = data.whole_documents(part, 1, 8)
        return "".join(BYTES.decode(b.tokens[:, 1:][b.weights > 0]) for b in batches)

    first, second = data.load(write(records), BYTES).hold_out(fraction, length)
    assert (targets(first), second and targets(second)) == (learned, held_out)
    trained = predictions(epoch(data.Loader(first, 2, 99)))
    assert sorted(seen[-1] for seen in trained.elements() if seen[-1] != "\0") == sorted(learned)


def test_a_batch_needs_none_of_the_readers_libraries():
    script = "import sys, jax_rwkv.data; sys.exit(bool({'grain', 'pyarrow'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", script], check=True)
