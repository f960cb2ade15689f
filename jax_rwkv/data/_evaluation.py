"""Batches that score whole documents."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from jax_rwkv.data._batch import Batch
from jax_rwkv.data._dataset import Dataset, LossOn, Span, check_shape, rows_of_share
from jax_rwkv.tokenizer import END_OF_TEXT


def _in_parts(spans: Iterable[Span], longest: int) -> Iterator[Span]:
    for span in spans:
        step = longest if span.opens_text else span.size
        yield from (span.cut(skip, step) for skip in range(0, span.size, step))


def _lanes(
    spans: Iterator[Span], count: int, length: int, packed: bool
) -> Iterator[list[tuple[list[Span], bool]]]:
    """For each batch and row, its spans and whether it starts afresh."""
    rests: list[Span | None] = [None] * count
    waiting = next(spans, None)
    while waiting or any(rests):
        rows = []
        for lane, first in enumerate(rests):
            row, is_fresh = [], first is None
            if first is None:
                first, waiting = waiting, next(spans, None)
            if first:
                row.append(first.cut(0, length))
                rests[lane] = first.cut(length, first.size) if first.size > length else None
                room = length - first.size
                while packed and waiting and waiting.size < room:
                    row.append(waiting)
                    room, waiting = room - waiting.size - 1, next(spans, None)
            rows.append((row, is_fresh))
        yield rows


def whole_documents(
    dataset: Dataset,
    batch_size: int,
    sequence_length: int,
    *,
    loss_on: LossOn = "answers",
    packed: bool = True,
    share: tuple[int, int] = (0, 1),
    balanced: bool = False,
) -> Iterator[Batch]:
    """Each token of each document once, in order; the 0 that ends a document is not scored.

    A document longer than a row goes on in the same row of the next batch, so carry the state
    over. `resets[:, 0]` is true where a row starts afresh instead, from the initial state.

    `balanced` cuts texts that would leave the other rows idle into parts, which start afresh. The
    other arguments are `Loader`'s.
    """
    check_shape(batch_size, sequence_length, loss_on)
    mine, spans = rows_of_share(batch_size, share), dataset._each_span()
    if balanced:
        rows_each = math.ceil((dataset.num_tokens + 1) / (batch_size * sequence_length))
        spans = _in_parts(spans, rows_each * sequence_length)
    for lanes in _lanes(spans, batch_size, sequence_length, packed):
        rows, fresh = zip(*(lanes[i] if i < batch_size else ([], True) for i in mine), strict=True)
        tokens, weights, resets = map(np.asarray, dataset._batch(rows, sequence_length, loss_on))
        resets[:, 0] = fresh
        yield Batch(tokens, weights * (tokens[:, 1:] != END_OF_TEXT), resets)


def count_bytes(dataset: Dataset, loss_on: LossOn = "answers") -> int:
    """The UTF-8 bytes of all that `whole_documents` scores: the divisor of bits per byte."""
    decode, count = dataset.tokenizer.decoder(), 0
    for batch in whole_documents(dataset, 1, 2**16, loss_on=loss_on):
        scored = batch.tokens[:, 1:][np.asarray(batch.weights) > 0]
        count += len(decode(scored.tolist()).encode())
    return count
