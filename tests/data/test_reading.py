"""Files as users have them, read as documents."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from jax_rwkv import data, tokenizer
from jax_rwkv.data import _records

BYTES = tokenizer.load("bytes")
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
def test_files_as_people_save_them_read_alike(tmp_path, read, mark, encoding, line_end):
    (tmp_path / "text").write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read(tmp_path / "text") == [TEXT]

    documents = [TEXT, "a\u2028b\r\n"]
    first, second = (json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in documents)
    lines = f'\n{first}\n \n{{"text": ""}}\n\ufeff{second} '
    for name in ("a.jsonl", "a.jsonl.txt"):
        (tmp_path / name).write_bytes(mark + lines.replace("\n", line_end).encode(encoding))
        assert read(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "it is not JSON .Unterminated string"),
        (b'["text"]', "it is not an object"),
        (b'{"Text": "a", "id": 1}', 'it has no "text", only "Text", "id"'),
        (b'{"text": null}', 'its "text" is null, not a string'),
        (b'{"text": "\\ud83d"}', 'its "text" holds .*ud83d", which is not a character'),
        (b"[" * 5000, "it is nested too deeply"),
        (b'{"messages": "Hi"}', 'its "messages" is "Hi", not a list'),
        (b'{"messages": [{"role": "user", "content": "Hi"}]}', "it has no answer"),
        (b'{"conversations": [{"from": "me", "value": ""}]}', "message 1: its role is 'me'"),
        (b'{"instruction": null}', 'its "instruction" is null'),
        (b'{"instruction": "Hi"}', 'it has no "output"'),
        (b'{"instruction": "Hi", "output": "\\u0000"}', ".*which is not a character"),
        (b'{"text": "caf\xe9"}', "it is not valid UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, read, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b"\r\n")
    (tmp_path / "b.txt").write_text("A good file does not excuse it.")
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: {message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", codecs.BOM_UTF8 + b" \r\n", "a.txt is empty"),
        ("a.txt", "café au lait".encode("latin-1"), "not valid UTF-8 at byte 3"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is binary"),
        ("a.bin", np.arange(200, dtype=np.uint16).tobytes(), "a.bin is binary"),
        ("a.bin", bytes(100), "a.bin is binary"),
        ("a.json", b'[{"size": 1}]', "a.json is not JSON Lines"),
        ("a.json", b'{\n  "size": 1\n}', "a.json is not JSON Lines"),
        ("a.txt", b"long " * 50_000 + b"caf\xe9 ", "not valid UTF-8 at byte 250003"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl is empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_files_that_are_not_text(tmp_path, read, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)
    with pytest.raises(ValueError, match=f"holds no text: .*{message}"):
        read(tmp_path)


def test_a_folder_is_read_in_order_and_reports_what_it_skips(tmp_path, read):
    files = {"b": b"two", "a": b"one", "in/c": b"three", ".git/d": b"no", ".e": b"no", "f": b"\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "in" / "loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "in")
    assert read(tmp_path) == ["one", "two", "three"]
    dataset = data.load(tmp_path, BYTES)
    assert dataset.describe().endswith("11 tokens in 3 document(s) from 3 file(s): a, b, in/c")
    skipped = [reason.split()[0] for reason in dataset.skipped]
    assert skipped == [str(tmp_path / "f"), str(tmp_path / "linked/c")]


def test_a_readme_is_learned_only_among_texts(tmp_path, read, write):
    (tmp_path / "README.md").write_text("About")
    assert read(tmp_path) == ["About"]
    write(["a"])
    assert read(tmp_path) == ["a"]
    assert "README.md is about the records" in data.load(tmp_path, BYTES).skipped[0]


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl.gz", "b.parquet", "b.bin"])
def test_a_git_lfs_pointer_is_an_error(tmp_path, write, name):
    write(["a"])
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer"):
        data.load(tmp_path, BYTES)


def test_the_standard_library_is_found(read):
    dataset = data.load(None, BYTES)
    assert dataset.num_tokens > 2_000_000
    assert "class ArgumentParser" in read(next(f for f in dataset.files if f.stem == "argparse"))[0]


@pytest.mark.parametrize(
    ("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("ZST", zstandard)]
)
def test_compressed_files_read_whole_or_not_at_all(tmp_path, read, write, suffix, library):
    texts = [f"{n} é" * 9 for n in range(2000)]
    path, packed = tmp_path / f"a.jsonl.{suffix}", library.compress(write(texts).read_bytes())
    path.write_bytes(packed * 2)
    assert read(path) == texts * 2
    for damaged in (packed + packed[:-9], b"not compressed"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"a.jsonl.{suffix} is damaged or cut short"):
            read(path)


def test_a_pipe_is_read(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[TEXT], daemon=True).start()
    assert read(tmp_path / "pipe") == [TEXT]


CHAT = "System: S\n\nUser: Q\nI\n\nAssistant: A\n\n"
RECORDS = {
    "messages": [
        {"role": "system", "content": "S"},
        {"role": "User", "content": "Q\n\nI"},
        {"role": "assistant", "content": "A"},
    ],
    "conversations": [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}],
}
CHATS = [
    {"messages": RECORDS["messages"]},
    {"conversations": RECORDS["conversations"], "system": "S"},
    {"instruction": "Q ", "input": "I", "output": "A", "system": "S"},
]


def test_each_form_of_chat_reads_alike_in_each_container(tmp_path, read, write):
    records, expected = [*CHATS, {"text": "T"}] * 700, [CHAT, CHAT, CHAT, "T"] * 700
    assert read(write(records)) == expected
    for name, indent in [("a.json", None), ("b.json", 2), ("c.jsonl", 2)]:
        (tmp_path / name).write_text(json.dumps(records, indent=indent))
        assert read(tmp_path / name) == expected
    columns = {key: [r.get(key) for r in records] for record in records[:4] for key in record}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=300)
    assert read(tmp_path / "a.parquet") == expected


def test_history_tools_and_an_unanswered_question(read, write):
    turns = [("human", "Q"), ("function_call", '{"name": "f"}'), ("observation", "R")]
    turns = [{"from": role, "value": text} for role, text in turns]
    records = [
        {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
        {"conversations": turns, "tools": '[{"name": "f"}]'},
    ]
    assert read(write(records)) == [
        "User: q\n\nAssistant: a\n\nUser: Q\n\nAssistant: A\n\n",
        'System: Tools:\n[\n{"name":"f"}\n]\nReturn only a JSON function call.\n\nUser: Q\n\n'
        'Assistant: ```json\n{"name":"f","arguments":{}}\n```\n\nUser: Function output:\nR\n\n',
    ]


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ('{"text": 1}]', 'line 9001, record 9001: its "text" is 1'),
        ('{"text":\nnothing}]', "line 9002: it is not JSON"),
        ('{"text": "cut', "line 9001: it is not JSON .Unterminated"),
        ('{"text": "cut"}', "line 9001: the array goes on with neither"),
    ],
)
def test_a_bad_item_of_an_array_is_reported_with_its_line(tmp_path, read, end, message):
    (tmp_path / "a.json").write_text("[" + '{"text": "a"},\n' * 9000 + end)
    with pytest.raises(ValueError, match=f"a.json, {message}"):
        read(tmp_path)


def test_bad_parquet(tmp_path, read):
    path = tmp_path / "a.parquet"
    for columns, message in [
        ({"text": ["a", None]}, 'row 2: its "text" is null'),
        ({"body": ["a"]}, 'row 1: it has no "text", only "body"'),
    ]:
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
        with pytest.raises(ValueError, match=f"a.parquet, {message}"):
            read(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
        read(path)


def test_a_record_past_the_limit_is_refused(tmp_path, read, write, monkeypatch):
    monkeypatch.setattr(_records, "MOST_CHARACTERS", 1000)
    records = [{"text": "a"}, {"text": "b" * 200_000}]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=0))
    for path in (write(records), tmp_path / "a.json"):
        with pytest.raises(ValueError, match=r"line \d: it has 1,000 characters or more"):
            read(path)
