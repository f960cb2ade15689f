"""How the "xla" recurrences cut sequences into spans of chunks, and put the results together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv._binding import Placement, zeros_of
from jax_rwkv.ops.recurrence._tokens import expand
from jax_rwkv.ops.recurrence.chunk_scores import reshaped


class Schedule(NamedTuple):
    chunk: int  # Tokens per update of the state; a power of two. 1 is the scan over tokens.
    span: int  # Chunks whose state-free part is computed together, from one saved state.
    levels_at_once: bool  # See `chunk_scores.prepare`.
    widen_first: bool  # Whether 16-bit arrays become float32 outside the loop.
    by_halves: bool = False  # Whether bfloat16 may take `chunk_halves`.
    flattens: bool = False  # Whether a token is one axis in the loop; see `Spans`.

    @property
    def tokens(self) -> int:
        return self.chunk * self.span

    def spans_in(self, length: int) -> int:
        return -(-length // self.tokens)

    def fitted(self, length: int) -> "Schedule":
        """A known length needs less padding than a symbolic one."""
        if not isinstance(length, int):
            return self
        chunk = min(self.chunk, max(2, 1 << (length - 1).bit_length()))
        return self._replace(chunk=chunk, span=-(-length // (chunk * self.spans_in(length))))


class Spans(NamedTuple):
    """Spans of equal length. To avoid padding, the last overlaps the one before it where it can.

    If the schedule flattens, a token is one axis in the loop. Otherwise a GPU would take a layout
    with the heads in front of time, and copy the whole sequence. A CPU writes flat chunks slowly.
    """

    schedule: Schedule
    time: int  # The position of that axis.
    length: int
    rank: int  # Of an input that has a time axis.
    copied: bool  # Whether the spans are `stacked` rather than read in place.

    def has_time(self, x: Array) -> bool:
        return x.ndim == self.rank

    def indices(self) -> Array:
        return jnp.arange(self._count)

    def real(self, index: Array) -> Array | None:
        """[1, ..., 1, tokens]: which are neither padding nor part of the span before."""
        size = self.schedule.tokens
        if isinstance(self.length, int) and self.length % size == 0:
            return None
        position = self._start(index) + jnp.arange(size)
        real = (position >= index * size) & (position < self.length)
        return lax.expand_dims(real, range(self.time))

    def widened(self, arrays: Sequence[Array], state: Array) -> list[Array]:
        return [x.astype(state.dtype) if self.schedule.widen_first else x for x in arrays]

    def reader(self, inputs: Sequence[Array], flags: Any) -> Callable[[Array], Any]:
        """Gives a span of the inputs and of the flags. An input without time is given whole."""
        flat = [self._padded(self._flat(x)) if self.has_time(x) else x for x in inputs]
        flags = jax.tree.map(self._padded, flags)

        def read(index: Array) -> Any:
            pieces = [
                self._unflat(self._slice(x, index), like) if self.has_time(like) else x
                for x, like in zip(flat, inputs, strict=True)
            ]
            return pieces, jax.tree.map(lambda x: self._slice(x, index), flags)

        return read

    def blank(self, like: Array) -> Array:
        """What `write` fills in, and `finished` then makes an array such as `like`."""
        zeros = zeros_of(jax.typeof(like))
        return self._padded(self._flat(zeros)) if self.has_time(like) else zeros

    def write(self, whole: Array, piece: Array, index: Array) -> Array:
        """Pieces without time are summed."""
        if not self.has_time(piece):
            return whole + piece
        return self._update(whole, self._flat(piece), self._start(index))

    def write_new(self, whole: Array, piece: Array, index: Array) -> Array:
        """As `write`, but it keeps what the span before wrote."""
        piece = self._flat(piece)
        if (real := self.real(index)) is not None:
            piece = jnp.where(expand(real, piece), piece, self._slice(whole, index))
        return self._update(whole, piece, self._start(index))

    def finished(self, whole: Array, like: Array) -> Array:
        if self.has_time(like):
            whole = self._unflat(self._cropped(whole), like)
        return whole.astype(like.dtype)

    def type_of_states(self, state: Any) -> Any:
        """That of a state for each span."""
        axes = "abc"[: state.ndim - self.time]
        shape = self._count, *state.shape[self.time :]
        return Placement(state, axes).aval(f"T{axes}", shape, state.dtype)

    def save(self, states: Array, state: Array, index: Array) -> Array:
        return self._update(states, jnp.expand_dims(state, self.time), index)

    def saved(self, states: Array, index: Array) -> Array:
        return jnp.squeeze(self._cut(states, index, 1), self.time)

    def stacked(self, x: Array) -> Array:
        """A copy with the spans in front."""
        before, after = x.shape[: self.time], x.shape[self.time + 1 :]
        x = self._padded(x).reshape(*before, self._count, self.schedule.tokens, *after)
        return jnp.moveaxis(x, self.time, 0)

    def unstacked(self, x: Array) -> Array:
        return self._cropped(lax.collapse(jnp.moveaxis(x, 0, self.time), self.time, self.time + 2))

    @property
    def _count(self) -> int:
        return self.schedule.spans_in(self.length)

    @property
    def _padded_length(self) -> int:
        overlaps = isinstance(self.length, int) and self._count > 1 and not self.copied
        return self.length if overlaps else self._count * self.schedule.tokens

    def _start(self, index: Array) -> Array:
        return jnp.minimum(index * self.schedule.tokens, self._padded_length - self.schedule.tokens)

    def _padded(self, x: Array) -> Array:
        extra = self._padded_length - self.length
        widths = [(0, extra if axis == self.time else 0, 0) for axis in range(x.ndim)]
        return x if extra == 0 else lax.pad(x, jnp.zeros((), x.dtype), widths)

    def _cropped(self, x: Array) -> Array:
        return lax.slice_in_dim(x, 0, self.length, axis=self.time)

    def _flat(self, x: Array) -> Array:
        if not self.schedule.flattens:
            return x
        token = math.prod(x.shape[self.time + 1 :])
        return reshaped(x, self.time + 2, (*x.shape[: self.time + 1], token))

    def _unflat(self, x: Array, like: Array) -> Array:
        return reshaped(x, self.time + 2, (*x.shape[: self.time + 1], *like.shape[self.time + 1 :]))

    def _slice(self, x: Array, index: Array) -> Array:
        return self._cut(x, self._start(index), self.schedule.tokens)

    def _cut(self, x: Array, start: Array, size: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, self.time, allow_negative_indices=False)

    def _update(self, x: Array, piece: Array, start: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(
            x, piece, start, self.time, allow_negative_indices=False
        )
