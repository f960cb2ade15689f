"""Tokenised documents, and the rows made of their spans."""

import bisect
import copy
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jax_rwkv.data._batch import Batch
from jax_rwkv.data._binidx import ANSWER, PROMPT, TEXT, TokenFile
from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

LossOn = Literal["answers", "all"]
WINDOW = 2**13  # Documents that are looked at, and packed, together.
MOST_FILES_NAMED = 10


class Span(NamedTuple):
    """Consecutive targets. They follow the token before them; at a text's start, token 0.

    A chat is read as a prompt is, from its first token, which is therefore no target.
    """

    start: int
    stop: int
    opens_text: bool

    @property
    def size(self) -> int:
        return self.stop - self.start

    def cut(self, skip: int, most: int) -> "Span":
        start = self.start + skip
        return Span(start, min(start + most, self.stop), self.opens_text and not skip)


class Dataset:
    """Documents whose tokens stay on disk. `load` and `prepare` make one.

    Attributes:
      files: those that were used.
      skipped: for each other file of a folder, its path and the reason.
    """

    def __init__(
        self,
        name: str,
        stored: TokenFile,
        tokenizer: Tokenizer,
        files: list[Path],
        skipped: list[str],
    ) -> None:
        self.name, self.tokenizer, self.files, self.skipped = name, tokenizer, files, skipped
        self._stored, self._start, self._stop = stored, 0, len(stored.tokens)
        self._items = range(stored.num_items)
        self._check_ids(*stored.sampled_range)

    def _check_ids(self, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= self.tokenizer.vocab_size:
            raise ValueError(
                f"{self.name} holds the id {lowest if lowest < 0 else highest}, but the tokenizer "
                f"has {self.tokenizer.vocab_size:,} tokens. Pass its own as --tokenizer."
            )

    @property
    def num_documents(self) -> int:
        return len(self._items)

    @property
    def num_tokens(self) -> int:
        """Without the 0 that ends each document."""
        return self._stop - self._start - self.num_documents

    @property
    def has_chats(self) -> bool:
        return self._stored.mask is not None

    @property
    def fingerprint(self) -> str:
        """Follows the tokens, wherever they lie. Of another program's .bin, a sample of them."""
        whole = self._stored.meta["checksum"] if self._stored.meta else 0
        return f"{self._stored.sample_checksum:08x}-{whole}-{self._start}-{self._stop}"

    def describe(self) -> str:
        size = f"{self.num_tokens:,} tokens in {self.num_documents:,} document(s)"
        text = f"{self.name}, {size} from {len(self.files):,} file(s)"
        if self.files == [Path(self.name).expanduser()]:
            return text
        folder = os.path.commonpath([path.parent for path in self.files]) or "."
        names = [os.path.relpath(path, folder) for path in self.files[:MOST_FILES_NAMED]]
        more = f" and {len(self.files) - len(names):,} more" * (len(self.files) > len(names))
        return f"{text}: {', '.join(names)}{more}"

    def describe_skipped(self) -> list[str]:
        lines = [f"skipped: {reason}." for reason in self.skipped[:MOST_FILES_NAMED]]
        more = len(self.skipped) - len(lines)
        return lines + [f"skipped {more:,} more files."] * (more > 0)

    def opening(self, count: int) -> list[int]:
        """A prompt from the first document: 0 and its first tokens, or a chat up to its answer."""
        span = next(self._each_span())
        tokens, mask = self._stored.tokens, self._stored.mask
        if mask is None or span.opens_text:
            return [
                END_OF_TEXT,
                *tokens[span.start : min(span.start + count, span.stop) - 1].tolist(),
            ]
        length = np.argmax(mask[span.start : span.stop] == ANSWER)
        return list(tokens[span.start - 1 : span.start + length].tolist())

    def hold_out(
        self, fraction: float, sequence_length: int, most_tokens: int | None = None
    ) -> tuple["Dataset", "Dataset | None"]:
        """Splits off about the last `fraction`, or None if there is too little for that.

        The cut lies between documents, unless it falls deep in a text that is longer than a row.
        """
        if not 0 <= fraction < 1:
            raise ValueError(f"hold_out: fraction must be from 0 to below 1; got {fraction}.")
        size = self._stop - self._start
        count = min(math.ceil(fraction * size), size - 2, most_tokens or size)
        if count <= 0:
            return self, None
        cut = self._stop - max(count, 2)
        item = self._item_at(cut)
        starts, stops, is_text = self._spans(np.array([item]))
        ends = int(starts[0]) - (not is_text[0]), int(stops[0])
        inner = [end for end in ends if self._start < end < self._stop]
        nearest = min(inner, key=lambda end: abs(end - cut), default=None)
        is_near = nearest is not None and abs(nearest - cut) <= count // 2
        if is_near or not is_text[0] or ends[1] - ends[0] <= sequence_length:
            if nearest is None:
                return self, None
            cut = nearest
        return self._part(self._start, cut), self._part(cut, self._stop)

    def _item_at(self, place: int) -> int:
        items = range(self._stored.num_items)
        return bisect.bisect_right(items, place, key=self._stored.start_of) - 1

    def _part(self, start: int, stop: int) -> "Dataset":
        part = copy.copy(self)
        part._start, part._stop = start, stop
        part._items = range(self._item_at(start), self._item_at(stop - 1) + 1)
        return part

    def _spans(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The fields of `Span`, for the whole of each item."""
        starts, stops = (ends.clip(self._start, self._stop) for ends in self._stored.extents(items))
        mask = self._stored.mask
        is_text = np.ones(len(items), bool) if mask is None else mask[starts] == TEXT
        return starts + ~is_text, stops, is_text

    def _spans_of(self, items: np.ndarray) -> list[Span]:
        fields = (field.tolist() for field in self._spans(items))
        return list(itertools.starmap(Span, zip(*fields, strict=True)))

    def _windows(self) -> Iterator[np.ndarray]:
        for first in self._items[::WINDOW]:
            yield np.arange(first, min(first + WINDOW, self._items.stop))
            self._stored.release()

    def _each_span(self) -> Iterator[Span]:
        return (span for items in self._windows() for span in self._spans_of(items) if span.size)

    def _batch(self, rows: Sequence[Sequence[Span]], length: int, loss_on: LossOn) -> Batch:
        """Each span takes a place more than it has targets, for the token before them."""
        stored, shape = self._stored, (len(rows), length + 1)
        tokens, learned = np.zeros(shape, np.int64), np.zeros(shape, bool)
        opens = np.zeros(shape, bool)
        for row, spans in enumerate(rows):
            place = 0
            for start, stop, opens_text in spans:
                targets = row, slice(place + 1, place + 1 + stop - start)
                tokens[row, place] = END_OF_TEXT if opens_text else stored.tokens[start - 1]
                tokens[targets], opens[row, place] = stored.tokens[start:stop], True
                if stored.mask is None or loss_on == "all":
                    learned[targets] = True
                else:
                    learned[targets] = stored.mask[start:stop] != PROMPT
                place = targets[1].stop
        stored.release()
        self._check_ids(tokens.min(), tokens.max())
        # Other programs' items may hold several documents.
        resets = opens | (tokens == END_OF_TEXT)
        resets[:, 0] = False
        return Batch(tokens.astype(np.int32), learned[:, 1:].astype(np.float32), resets[:, :-1])


def rows_of_share(batch_size: int, share: tuple[int, int]) -> range:
    """The rows of a batch that a share reads. Those from `batch_size` on are padding."""
    index, count = share
    if not 0 <= index < count:
        raise ValueError(f"share must be (index, count), with 0 <= index < count; got {share}.")
    size = math.ceil(batch_size / count)
    return range(index * size, (index + 1) * size)


def check_shape(batch_size: int, sequence_length: int, loss_on: str) -> None:
    if batch_size < 1 or sequence_length < 1:
        raise ValueError(
            "batch_size and sequence_length must be positive; "
            f"got {batch_size} and {sequence_length}."
        )
    if loss_on not in ("answers", "all"):
        raise ValueError(f'loss_on must be "answers" or "all"; got {loss_on!r}.')
