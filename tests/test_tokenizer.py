"""The World, byte and tokenizer.json tokenizers."""

import json
import sys

import pytest
from checkpoint.helpers import hub_tokenizer_json
from samples import world, write_tokenizer_json

from jax_rwkv import tokenizer

TEXT = "héllo 한국어 🙂🧬 𓀀\n\tend "


@pytest.fixture(params=["world", "bytes", "json"])
def any_tokenizer(request, tmp_path):
    if request.param == "json":
        write_tokenizer_json(tmp_path)
        return tokenizer.load(tmp_path)
    return world() if request.param == "world" else tokenizer.load("bytes")


def test_world_matches_the_official_tokenizer(reference_dir):
    cases = json.loads((reference_dir / "tokenizer.json").read_text("utf-8"))["cases"]
    assert len(cases) == 28
    for case in cases:
        assert world().encode(case["text"]) == case["ids"]
        assert world().decode(case["ids"]) == case["text"]
    assert world().vocab_size == 65530
    assert world().decode([98, tokenizer.END_OF_TEXT]) == "a"


def test_a_token_of_bytes_is_a_byte():
    assert tokenizer.load("bytes").encode("aé") == [97, 195, 169]


def test_tokenizer_json_merges_and_does_not_truncate(tmp_path):
    write_tokenizer_json(tmp_path)
    loaded = tokenizer.load(tmp_path / "tokenizer.json")
    assert loaded.vocab_size == 259
    assert loaded.encode("!llo!ll!<|endoftext|>") == [1, 258, 1, 257, 1, 0]


def test_streaming_never_splits_a_character(any_tokenizer):
    decode = any_tokenizer.decoder()
    pieces = [decode([token]) for token in any_tokenizer.encode(TEXT)]
    assert "" in pieces  # Some character did take several tokens.
    assert "".join(pieces) == TEXT
    assert decode([], final=True) == ""


def test_many_texts_encode_as_each_does(any_tokenizer):
    texts = [TEXT, "", "a"]
    arrays = any_tokenizer.encode_arrays(texts, "uint16")
    assert [array.tolist() for array in arrays] == list(map(any_tokenizer.encode, texts))
    assert {array.dtype.name for array in arrays} == {"uint16"}


def test_half_a_character_at_the_end_is_marked(any_tokenizer):
    assert any_tokenizer.decode(any_tokenizer.encode("a𓀀")[:-1]) == "a\ufffd"


def test_bad_text_and_ids(any_tokenizer):
    with pytest.raises(TypeError, match="must be a str; got bytes"):
        any_tokenizer.encode(b"text")
    with pytest.raises(ValueError, match=r"character 1 is .* half a surrogate pair"):
        any_tokenizer.encode("a\ud83d")
    for token in (-1, any_tokenizer.vocab_size):
        with pytest.raises(ValueError, match=f"ids must be in .*; got {token}"):
            any_tokenizer.decode([token])


def test_bad_sources(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match='A tokenizer is "world", "bytes" or'):
        tokenizer.load("World")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"it is no tokenizer\.json"):
        tokenizer.load(tmp_path)
    monkeypatch.setitem(sys.modules, "pyrwkv_tokenizer", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs pyrwkv_tokenizer\. Install the extra"):
        tokenizer.load("world")


@pytest.mark.parametrize("kind", ["WordPiece", "RwkvTrie"])
def test_the_hubs_tokenizer_json_is_world(reference_dir, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "tokenizers", None)  # So its version cannot matter.
    text = hub_tokenizer_json().replace('"type": "WordPiece"', f'"type": "{kind}"')
    (tmp_path / "tokenizer.json").write_text(text, "utf-8-sig")
    loaded = tokenizer.load(tmp_path)
    for case in json.loads((reference_dir / "tokenizer.json").read_text("utf-8"))["cases"]:
        assert loaded.encode(case["text"]) == case["ids"]
    assert loaded.encode(" the" * 250_000) == [22590] * 250_000
    assert loaded.vocab_size == 65530


def test_only_worlds_own_vocabulary_is_taken_for_it(tmp_path, monkeypatch):
    content = json.loads(hub_tokenizer_json())
    content["added_tokens"].append({"id": 65530, "content": "<|im_start|>"})
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="adds 1 token.* encoded as plain text"):
        tokenizer.load(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    vocab = content["model"]["vocab"]
    for change in ({"a": vocab["b"], "b": vocab["a"]}, {"aNewWord": 65536}):
        content["model"]["vocab"] = vocab | change
        (tmp_path / "tokenizer.json").write_text(json.dumps(content))
        with pytest.raises(ModuleNotFoundError, match="needs tokenizers"):
            tokenizer.load(tmp_path)


@pytest.mark.parametrize("text", ["[" * 10**5, "[]", '{"model": {"type": "RwkvTrie"}}'], ids=len)
def test_damaged_json_is_named(tmp_path, text):
    (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(ValueError, match=r"tokenizer\.json: it is no tokenizer\.json"):
        tokenizer.load(tmp_path)
