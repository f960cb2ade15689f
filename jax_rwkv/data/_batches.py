"""A stream of tokens, cut into rows to learn from and rows to measure on."""

import itertools
from collections.abc import Iterator

import numpy as np

from jax_rwkv.tokenizer import END_OF_TEXT

PADDING = -1


def hold_out(tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits off about the last `count` targets: whole documents, if that comes near enough."""
    cut = len(tokens) - 1 - count
    starts = np.flatnonzero(tokens == END_OF_TEXT)
    near = starts[(starts > 0) & (np.abs(starts - cut) <= count // 2)]
    if near.size:
        cut = int(near[np.abs(near - cut).argmin()])
    # The token at the cut is the last target of one part, and the first input of the other.
    return tokens[: cut + 1], tokens[cut:]


class Batches:
    """Gives int32 [batch_size, sequence_length + 1]: inputs, and one more target.

    A packed row runs on through documents; otherwise it ends with its own. Pads follow its end.
    """

    def __init__(
        self, tokens: np.ndarray, batch_size: int, sequence_length: int, packed: bool = True
    ) -> None:
        self._tokens, self._packed = tokens, packed
        self._batch_size, self._length = batch_size, sequence_length
        self._last = len(tokens) - 1
        self._boundaries = np.union1d(np.flatnonzero(tokens == END_OF_TEXT), [0, self._last])
        edges = np.array([0, self._last]) if packed else self._boundaries
        # Rows from these starts hold each target once.
        self._tiling = np.concatenate(
            [np.arange(start, end, sequence_length) for start, end in itertools.pairwise(edges)]
        )

    def random(self, seed: int, step: int) -> np.ndarray:
        """Depends on nothing but its arguments, so that a resumed run sees the same batches."""
        rng = np.random.default_rng([seed, step])
        if not self._packed:
            return self._rows(rng.choice(self._tiling, self._batch_size))
        places = rng.integers(self._last, size=self._batch_size)
        openings = self._boundaries[np.searchsorted(self._boundaries, places, "right") - 1]
        # A document that is no longer than a row is always read from its beginning.
        within = np.minimum(places, self._last - self._length)
        return self._rows(np.where(places - openings < self._length, openings, within))

    def in_order(self) -> Iterator[np.ndarray]:
        for first in range(0, len(self._tiling), self._batch_size):
            yield self._rows(self._tiling[first : first + self._batch_size])

    def _rows(self, starts: np.ndarray) -> np.ndarray:
        batch = np.full((self._batch_size, self._length + 1), PADDING, np.int32)
        for row, start in zip(batch, starts, strict=False):
            following = self._boundaries[np.searchsorted(self._boundaries, start, "right")]
            piece = self._tokens[start : (self._last if self._packed else following) + 1]
            row[: len(piece)] = piece[: len(row)]
        return batch
