"""Tokens on disk: RWKV-LM's files, ours beside them, and the cache."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import filelock
import numpy as np
import pytest

from jax_rwkv import chat, data, tokenizer
from jax_rwkv.cli import main
from jax_rwkv.data import _binidx, _tokenize

BYTES = tokenizer.load("bytes")
STORED = Path(__file__).with_name("version-1")
QUESTION = {"instruction": "2+2?", "output": "4"}


def index_of(lengths, code=8, itemsize=2):
    count, offsets = len(lengths), [sum(lengths[:n]) * itemsize for n in range(len(lengths))]
    layout = f"<9sQBQQ{count}i{count}q{count + 1}q"
    header = b"MMIDIDX\0\0", 1, code, count, count + 1
    return struct.pack(layout, *header, *lengths, *offsets, *range(count + 1))


def learned(dataset, **options):
    tokens, weights, _ = next(data.Loader(dataset, 1, 200, **options))
    return dataset.tokenizer.decode(tokens[:, 1:][weights > 0])


def test_the_command_writes_rwkv_lms_files(tmp_path, write, world, capsys, monkeypatch):
    monkeypatch.setattr(_binidx, "BLOCK", 2)
    monkeypatch.setattr(_tokenize, "GROUP_CHARACTERS", 100)
    texts = ["Hello world", "你好。\n\n", "a", "b c", "d"]
    command = ["prepare", "--data", str(write(texts)), "--out", str(tmp_path / "v1.2")]
    assert main(command) == 0
    output, errors = capsys.readouterr()
    assert "5 document(s)" in output
    assert errors.startswith("tokenising: 100%")
    assert "\r" not in errors
    documents = [[*world.encode(text), 0] for text in texts]
    assert (tmp_path / "v1.2.bin").read_bytes() == np.concatenate(documents).astype("<u2").tobytes()
    assert (tmp_path / "v1.2.idx").read_bytes() == index_of(list(map(len, documents)))
    assert data.prepared_tokenizer(tmp_path / "v1.2.bin") == "world"
    with pytest.raises(ValueError, match=r"another tokenizer \(world\)"):
        data.load(tmp_path / "v1.2", BYTES)

    before = {path: path.read_bytes() for path in tmp_path.glob("*v1*")}
    assert main(command) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    write([*texts, {"no": 1}])
    assert main([*command, "--overwrite"]) == 1
    assert {path: path.read_bytes() for path in tmp_path.glob("*v1*")} == before


def test_a_long_text_has_the_tokens_of_one_call(tmp_path, write, world):
    text = "Some words,  and\n\nlines.\n" * 9000 + "没有空格的句子。\n\n" * 20_000 + "ab" * 70_000
    (tmp_path / "a.txt").write_text(text)
    for source in (tmp_path / "a.txt", write([text])):
        data.prepare(source, world, tmp_path / "out", overwrite=True)
        assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == [*world.encode(text), 0]


def test_a_text_too_long_for_one_item_goes_on_in_the_next(tmp_path, write, monkeypatch):
    monkeypatch.setattr(_binidx, "LONGEST_ITEM", 100_000)
    monkeypatch.setattr(_tokenize, "GROUP_CHARACTERS", 100)
    data.prepare(write(["a " * 125_000, "b"]), BYTES, tmp_path / "out")
    assert (tmp_path / "out.idx").read_bytes() == index_of([100_000, 100_000, 50_001, 2])


def test_chats_keep_their_answers_and_have_the_templates_ids(tmp_path, write, world, monkeypatch):
    monkeypatch.setattr(_tokenize, "GROUP_CHARACTERS", 1)
    source = write(["some text", QUESTION])
    data.prepare(source, world, tmp_path / "out")
    messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    ids = [*world.encode("some text"), 0, *chat.encode(messages, world)[0], 0]
    assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == ids
    dataset = data.load(tmp_path / "out.bin", world)
    assert learned(dataset) == "some text 4\n\n"
    assert dataset.fingerprint == data.load(source, world).fingerprint
    data.prepare(write(["only text"]), world, tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out.mask").exists()


def test_side_files_of_version_1_open():
    """Made by `jax-rwkv prepare --tokenizer bytes`, from the text "text" and QUESTION."""
    dataset = data.load(STORED, BYTES)
    assert learned(dataset) == "text\0 4\n\n\0"
    assert learned(dataset, loss_on="all") == "text\0ser: 2+2?\n\nAssistant: 4\n\n\0"
    assert dataset.fingerprint == "a8f64074-1272768437-0-32"


@pytest.mark.parametrize(("code", "dtype"), [(1, "u1"), (4, "<i4"), (5, "<i8"), (8, "<u2")])
def test_other_programs_files_are_read(tmp_path, code, dtype):
    np.array(list(b"ab\0c\0de"), dtype).tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(index_of([5, 0, 2], code, np.dtype(dtype).itemsize))
    tokens, weights, resets = next(data.Loader(data.load(tmp_path / "a.idx", BYTES), 1, 8))
    assert bytes(tokens[0].tolist()) == b"\0ab\0c\0\0de"
    assert weights.tolist() == [[1, 1, 1, 1, 1, 0, 1, 1]]
    assert np.flatnonzero(resets).tolist() == [3, 5, 6]


def test_ids_beyond_the_tokenizer_are_refused_wherever_they_stand(tmp_path, monkeypatch):
    np.array([1] * 98 + [256, 0], "<u2").tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(index_of([100]))
    with pytest.raises(ValueError, match="holds the id 256, but the tokenizer has 256"):
        data.load(tmp_path, BYTES)
    monkeypatch.setattr(_binidx, "BLOCK", 1)
    loader = data.Loader(data.load(tmp_path, BYTES), 1, 100)
    with pytest.raises(ValueError, match="holds the id 256"):
        next(loader)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("bin", lambda b: b[:-1], "has 63 bytes, but its index says 64"),
        ("bin", lambda b: b"x" + b[1:], "has changed since"),
        ("idx", lambda b: b"", "is not a binidx index"),
        ("idx", lambda b: b[:17] + b"\6" + b[18:], "dtype code 6"),
        ("idx", lambda b: b[:18] + b"\xff" * 8 + b[26:], "is cut short"),
        ("idx", lambda b: b[:34] + b"\1" + b[35:], "do not join up"),
        ("idx", None, "binary, not text, and has no chats.idx"),
        ("mask", lambda b: b[:-1], "is cut short"),
        ("mask", None, "mask is missing"),
        ("meta", lambda b: b[:-9], "meta is damaged"),
        ("meta", lambda b: json.dumps({"version": 2}).encode(), "has version 2"),
    ],
)
def test_damage_is_named(tmp_path, suffix, change, message):
    path = shutil.copytree(STORED, tmp_path / "copy") / f"chats.{suffix}"
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ValueError, match=message):
        data.load(path.with_suffix(".bin"), BYTES)


def test_a_second_writer_is_refused_and_a_killed_ones_files_are_cleared(tmp_path, write):
    source, partial = write(["a"]), tmp_path / ".out.partial"
    partial.mkdir()
    (partial / "tokens.bin").write_text("left by a kill")
    with filelock.FileLock(partial / "lock"), pytest.raises(ValueError, match="Another process"):
        data.prepare(source, BYTES, tmp_path / "out")
    assert learned(data.prepare(source, BYTES, tmp_path / "out")) == "a\0"
    assert not partial.exists()


def test_a_cache_spares_tokenising_until_something_changes(tmp_path, write, world, monkeypatch):
    source, cache = write(["ab"]), tmp_path / "run" / "data"
    first = data.load(source, BYTES, cache=cache)
    with monkeypatch.context() as patch:
        patch.setattr(_tokenize, "_encode", None)
        assert data.load(write(["ab"]), BYTES, cache=cache).fingerprint == first.fingerprint
        assert data.load(tmp_path, BYTES, cache=cache).fingerprint == first.fingerprint
    next(cache.glob("*.bin")).write_bytes(b"")
    assert learned(data.load(source, BYTES, cache=cache)) == "ab\0"
    assert learned(data.load(source, world, cache=cache)) == "ab"
    changed = data.load(write(["ac"]), BYTES, cache=cache)
    assert learned(changed) == "ac\0"
    assert changed.fingerprint != first.fingerprint


def test_a_cache_with_one_bit_flipped_is_made_again(tmp_path, write, monkeypatch):
    monkeypatch.setattr(_binidx, "BLOCK", 1)  # So that the sample misses it.
    source, cache = write(["a" * 150]), tmp_path / "cache"
    data.load(source, BYTES, cache=cache)
    with open(next(cache.glob("*.bin")), "r+b") as file:
        file.write(b"a\0c")
    assert learned(data.load(source, BYTES, cache=cache)) == "a" * 150 + "\0"


def test_the_checksum_of_format_1(tmp_path, write, world):
    (tmp_path / "README").write_text("About")
    (tmp_path / "array.json").write_text('[{"text": "was not read"}]')
    write(["one", "two"])
    assert data.format_1_checksum(tmp_path, BYTES) == zlib.crc32(b"\0About\0one\0two")
    stream = np.array([0, *world.encode("one"), 0, *world.encode("two")], np.uint16)
    assert data.format_1_checksum(tmp_path / "data.jsonl", world) == zlib.crc32(stream.data)
