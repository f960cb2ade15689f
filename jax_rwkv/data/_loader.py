"""Shuffled batches, epoch after epoch, on Grain."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_rwkv._extras import import_optional
from jax_rwkv.data._batch import Batch
from jax_rwkv.data._dataset import Dataset, LossOn, check_shape, rows_of_share
from jax_rwkv.data._packing import Rows
from jax_rwkv.tokenizer import END_OF_TEXT

BATCHES_READ_AHEAD = 4
PREVIEW_CHARACTERS = 240  # Of each learned or unlearned stretch.


class Loader:
    """An endless iterator of `Batch`. Each epoch holds every document once, in a new order.

    A document that fits in a row is whole. A longer text is split over rows; a longer chat is left
    out. Rows of weight 0 fill an epoch up to whole batches.

    Args:
      loss_on: in chats, "answers" or "all". Text is always learned whole.
      packed: if false, each document has a row of its own, as a tuned state needs.
      share: (index, count). Only that part of each batch is read and returned, padded to the
        size of the others. Together, the shares are the same batch for any count.

    Attributes:
      too_long: how many documents are longer than a row.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        sequence_length: int,
        *,
        seed: int = 0,
        loss_on: LossOn = "answers",
        packed: bool = True,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        check_shape(batch_size, sequence_length, loss_on)
        mine = rows_of_share(batch_size, share)
        self._dataset, self._length, self._loss_on = dataset, sequence_length, loss_on
        self._rows = rows = Rows(dataset, sequence_length, packed)
        if not len(rows):
            raise ValueError(
                f"No chat of {dataset.name} fits in a row of {sequence_length} tokens. "
                f"A sequence length of {rows.longest} would hold them all."
            )
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.too_long = rows.split_texts + rows.dropped_chats

        def read(numbers: np.ndarray) -> Batch:
            wanted = [int(numbers[row]) if row < batch_size else len(rows) for row in mine]
            spans = [rows.spans(number) if number < len(rows) else [] for number in wanted]
            rows.release()
            return dataset._batch(spans, sequence_length, loss_on)

        grain = import_optional("grain", "Loader")
        # Grain adds the epoch to the seed, so seed 1 would repeat seed 0 an epoch later.
        scattered = int(np.random.SeedSequence(seed).generate_state(1)[0])
        order = grain.MapDataset.range(self.steps_per_epoch * batch_size).shuffle(scattered)
        batches = order.batch(batch_size, batch_fn=np.array).repeat().map(read)
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=BATCHES_READ_AHEAD)
        self._batches = iter(batches.to_iter_dataset(options))

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        batch: Batch = next(self._batches)
        return batch

    @property
    def position(self) -> dict[str, int]:
        """JSON for `seek`, which may be that of a loader with another share."""
        return {"step": self._batches.get_state()["next_index"]}

    def seek(self, position: Mapping[str, Any]) -> None:
        """Goes to any step at once, without reading those before it."""
        if not isinstance(step := position.get("step"), int) or step < 0:
            raise ValueError(f'seek: a position is {{"step": n}}, with n from 0; got {position}.')
        self._batches.set_state({"next_index": step})

    def describe(self) -> str:
        rows = self._rows
        fill = rows.num_targets / (len(rows) * self._length)
        text = f"{self.steps_per_epoch:,} step(s), {len(rows):,} row(s), {fill:.0%} full"
        if rows.split_texts:
            text += f"; {rows.split_texts:,} text(s) longer than a row are split"
        if rows.dropped_chats:
            text += f"; {rows.dropped_chats:,} chat(s) too long for a row are left out"
            text += f" (the longest document has {rows.longest:,} tokens)"
        return text

    def preview(self) -> str:
        """The first record that is used, as the model sees it. What it learns is in [[ ]]."""
        spans = self._dataset._each_span()
        span = next(span for span in spans if span.opens_text or span.size <= self._length)
        span = span.cut(0, self._length)
        tokens, weights, _ = self._dataset._batch([[span]], span.size, self._loss_on)
        marked = zip([False, *(np.asarray(weights)[0] > 0)], tokens[0].tolist(), strict=True)
        stretches = []
        for is_learned, group in itertools.groupby(marked, lambda pair: pair[0]):
            decode = self._dataset.tokenizer.decoder()
            text = "".join("<0>" if id == END_OF_TEXT else decode([id]) for _, id in group)
            if len(text) > PREVIEW_CHARACTERS:
                text = f"{text[: PREVIEW_CHARACTERS // 2]} ... {text[-PREVIEW_CHARACTERS // 2 :]}"
            text = text.replace("\n", "\\n")
            stretches.append(f"[[{text}]]" if is_learned else text)
        return "".join(stretches)
