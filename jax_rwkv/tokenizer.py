"""Text to token ids and back. docs/generation.md is the manual."""

import abc
import ast
import codecs
import functools
import json
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jax_rwkv._extras import import_optional

__all__ = ["END_OF_TEXT", "Decoder", "Tokenizer", "load"]

END_OF_TEXT = 0  # Stands between documents, in every RWKV vocabulary.
MOST_JSON_BYTES = 2**26  # World's tokenizer.json takes 2 MB.
_PADDED_WORLD = 65536  # The ids past its own are fillers.
_REPLACEMENT = "\ufffd"


class Decoder(Protocol):
    """Takes the next ids of one text, and returns the characters that they complete."""

    def __call__(self, ids: Iterable[int], final: bool = False) -> str: ...


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"encode: text must be a str; got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"encode: character {error.start} is {text[error.start]!r}, which is not text: "
            "half a surrogate pair, or a byte that was not UTF-8."
        ) from None
    return text


class Tokenizer(abc.ABC):
    """What `load` returns. Its ids are 0 to `vocab_size` - 1."""

    vocab_size: int
    # The bytes of each id, if encoding always takes the longest of them that matches.
    pieces: Sequence[bytes] | None = None

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added or cut."""
        return self._encode(_checked_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that are not UTF-8 become U+FFFD."""
        return self.decoder()(ids, final=True)

    @abc.abstractmethod
    def decoder(self) -> Decoder:
        """For streaming: holds back a split character until it is whole, or `final` is true."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    def encode_arrays(self, texts: Sequence[str], dtype: DTypeLike) -> list[np.ndarray]:
        """`encode` for many texts at once, on all cores."""
        return [np.array(ids, dtype) for ids in self._encode_many(list(map(_checked_text, texts)))]

    @abc.abstractmethod
    def _encode_many(self, texts: list[str]) -> Iterable[ArrayLike]: ...

    def _checked(self, ids: Iterable[int]) -> list[int]:
        checked = list(map(operator.index, ids))
        for token in checked:
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"decode: ids must be in 0..{self.vocab_size - 1}; got {token}.")
        return checked


class _ByteTable(Tokenizer):
    """Each id stands for a string of bytes."""

    def __init__(self, table: Sequence[bytes]) -> None:
        self.pieces = self._table = table
        self.vocab_size = len(table)

    def decoder(self) -> Decoder:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        def decode(ids: Iterable[int], final: bool = False) -> str:
            return utf8.decode(b"".join(self._table[i] for i in self._checked(ids)), final)

        return decode


class _Bytes(_ByteTable):
    def __init__(self) -> None:
        super().__init__([bytes([byte]) for byte in range(256)])

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def _encode_many(self, texts: list[str]) -> Iterable[ArrayLike]:
        # Lists would take eight times the texts' memory.
        return (np.frombuffer(text.encode(), np.uint8) for text in texts)


@functools.cache
def _read_world_vocabulary(path: str) -> tuple[bytes, ...]:
    with open(path, encoding="utf-8") as lines:  # Each has an id, a Python literal and its length.
        literals = ",".join(line.split(" ", 1)[1].rsplit(" ", 1)[0] for line in lines)
    pieces = ast.literal_eval(literals)
    return b"", *(piece.encode() if isinstance(piece, str) else piece for piece in pieces)


class _World(_ByteTable):
    def __init__(self) -> None:
        package = import_optional("pyrwkv_tokenizer", "The World tokenizer")
        self._encoder = package.RWKVTokenizer()
        # Its own decoder panics on part of a character, so the bytes come from its vocabulary.
        super().__init__(_read_world_vocabulary(self._encoder.vocab_filepath))

    def is_in(self, vocabulary: Mapping[str, Any]) -> bool:
        """Whether a tokenizer.json's vocabulary has every token, in GPT-2's alphabet for bytes."""
        unprintable = [*range(33), *range(127, 161), 173]
        alphabet = {byte: 256 + place for place, byte in enumerate(unprintable)}
        spelled = (piece.decode("latin-1").translate(alphabet) for piece in self._table)
        has_each = all(vocabulary.get(text) == token for token, text in enumerate(spelled) if text)
        return has_each and len(vocabulary) <= _PADDED_WORLD

    def _encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text))

    def _encode_many(self, texts: list[str]) -> Iterable[ArrayLike]:
        return list(self._encoder.encode_batch(texts))


class _HuggingFace(Tokenizer):
    def __init__(self, package: Any, content: Any) -> None:
        loaded = package.Tokenizer.from_str(json.dumps(content))
        # A file may ask for every text to be cut or padded to one length.
        if hasattr(loaded, "compile"):  # From version 1.0.
            loaded.truncation = loaded.padding = None
            loaded = loaded.compile()
        else:
            loaded.no_truncation()
            loaded.no_padding()
        self._library: Any = loaded
        self.vocab_size = max(loaded.get_vocab().values(), default=-1) + 1

    def _encode(self, text: str) -> list[int]:
        return list(self._library.encode(text, add_special_tokens=False).ids)

    def _encode_many(self, texts: list[str]) -> Iterable[ArrayLike]:
        return (each.ids for each in self._library.encode_batch(texts, add_special_tokens=False))

    def decoder(self) -> Decoder:
        # A token's text can depend on the one before it, so the last piece stays as context.
        shown: list[int] = []
        pending: list[int] = []

        def text_of(ids: list[int]) -> str:
            return str(self._library.decode(ids, skip_special_tokens=False))

        def decode(ids: Iterable[int], final: bool = False) -> str:
            nonlocal shown, pending
            pending += self._checked(ids)
            text = text_of(shown + pending)[len(text_of(shown)) :]
            if not text or (text.endswith(_REPLACEMENT) and not final):
                return ""
            shown, pending = pending, []
            return text

        return decode


def _as_world(content: Any) -> _World | None:
    """The Hub's files take a text as one word, which `tokenizers` is slow at or refuses."""
    match content:
        case {"model": {"type": "RwkvTrie", "vocab": dict(vocabulary)}}:
            pass
        case {
            "model": {
                "type": "WordPiece",
                "continuing_subword_prefix": "",
                "vocab": dict(vocabulary),
            },
            "pre_tokenizer": {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        } if not content.get("normalizer"):
            pass
        case _:
            return None
    world = _World()
    return world if world.is_in(vocabulary) else None


def _from_json(path: Path) -> Tokenizer:
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(f"Cannot load {path}: it has {size:,} bytes, past {MOST_JSON_BYTES:,}.")
    text = path.read_bytes()
    try:
        content = json.loads(text)
        if not (world := _as_world(content)):
            return _HuggingFace(import_optional("tokenizers", "A tokenizer.json"), content)
        added = [entry for entry in content.get("added_tokens") or () if entry["id"] != END_OF_TEXT]
    except ImportError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(
            f"Cannot load {path}: it is no tokenizer.json ({error!r:.200})."
        ) from error
    if added:
        warnings.warn(
            f"{path} adds {len(added)} token(s) to the World vocabulary. They are not used: their "
            "names are encoded as plain text.",
            stacklevel=3,
        )
    return world


def load(source: str | os.PathLike[str]) -> Tokenizer:
    """Gives "world", "bytes", or the tokenizer of a tokenizer.json file or of its folder."""
    if source == "world":
        return _World()
    if source == "bytes":
        return _Bytes()
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    if not path.exists():
        raise FileNotFoundError(
            f'Cannot load {path}: there is no such file. A tokenizer is "world", "bytes" or a '
            "tokenizer.json."
        )
    return _from_json(path)
