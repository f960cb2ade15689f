"""Text to token ids and back. docs/generation.md is the manual."""

import abc
import ast
import codecs
import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jax_rwkv._extras import import_optional

__all__ = ["END_OF_TEXT", "Decoder", "Tokenizer", "load"]

END_OF_TEXT = 0  # Stands between documents, in every RWKV vocabulary.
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

    def _encode_array(self, text: str, dtype: DTypeLike) -> np.ndarray:
        return self.encode_arrays([text], dtype)[0]

    def _checked(self, ids: Iterable[int]) -> list[int]:
        checked = list(map(operator.index, ids))
        for token in checked:
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"decode: ids must be in 0..{self.vocab_size - 1}; got {token}.")
        return checked


class _ByteTable(Tokenizer):
    """Each id stands for a string of bytes."""

    def __init__(self, table: Sequence[bytes]) -> None:
        self._table = table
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


class _World(_ByteTable):
    def __init__(self) -> None:
        package = import_optional("pyrwkv_tokenizer", "The World tokenizer")
        self._encoder = package.RWKVTokenizer()
        # Its own decoder panics on part of a character, so the bytes come from its vocabulary.
        pieces = {END_OF_TEXT: b""}
        with open(self._encoder.vocab_filepath, encoding="utf-8") as lines:
            for line in lines:  # An id, a Python literal and its length.
                token, rest = line.split(" ", 1)
                piece = ast.literal_eval(rest.rsplit(" ", 1)[0])
                pieces[int(token)] = piece.encode() if isinstance(piece, str) else piece
        super().__init__([pieces[token] for token in range(len(pieces))])

    def _encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text))

    def _encode_many(self, texts: list[str]) -> Iterable[ArrayLike]:
        return list(self._encoder.encode_batch(texts))


class _HuggingFace(Tokenizer):
    def __init__(self, path: Path) -> None:
        package = import_optional("tokenizers", "A tokenizer.json")
        content = path.read_bytes()
        try:
            loaded = package.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"Cannot load {path}: it is no tokenizer.json ({error}).") from error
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
    return _HuggingFace(path)
