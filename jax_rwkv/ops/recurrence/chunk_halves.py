"""As `chunk_scores`, for bfloat16 on an accelerator: two products, and far fewer bytes.

With g the running sum of w, each half of a chunk factors the decay between two tokens at its own
middle m, as exp(g[t] - m) * exp(m - g[s]). Those stay in range because no quarter of a chunk may
decay by more than `QUARTER_RANGE`. What that lets through is below bfloat16's rounding.

The first half's factoring also serves to read the state, and the second half's to write it. There
is a first gradient, and no other derivative.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_rwkv.ops.recurrence.chunk_scores import (
    Products,
    constant,
    cut,
    reshaped,
    stacked,
    times_terms,
)

LENGTH = 32
HALF, QUARTER = LENGTH // 2, LENGTH // 4
QUARTER_RANGE = 56.0  # Of float32's 87; the rest is for the sizes of inputs and cotangents.

_EARLY, _LATE, _ALL = slice(0, HALF), slice(HALF, LENGTH), slice(0, LENGTH)
_dot = Products(jnp.bfloat16, lax.Precision.DEFAULT)


class Chunk(NamedTuple):
    """Has the methods of `chunk_scores.Chunk`."""

    queries: Array  # [Q L, N], decayed from the first middle.
    keys: Array  # [K L, N], decayed to the second.
    to_middle: Array  # [N, 1], from the start to the first.
    to_end: Array  # [N, 1], from the second.
    decay: Array  # [N, 1], over all of it.
    reading: Array | None = None  # [Q L, 1]: whether no reset parts a query from the start.
    writing: Array | None = None  # [K L, 1]: and a key from the end.

    def read(self, state: Array, dot: Products) -> Array:
        found = dot(self.queries, lax.stop_gradient(self.to_middle) * state).astype(state.dtype)
        return found if self.reading is None else jnp.where(self.reading, found, 0)

    def write(self, state: Array, values: Array, dot: Products) -> Array:
        if self.writing is not None:
            values = jnp.where(self.writing, values, 0)
        # The barrier keeps XLA from joining this product to another, which takes two copies.
        added = dot(self.keys, lax.optimization_barrier(values), "ki,kj").astype(state.dtype)
        return self.decay * state + lax.stop_gradient(self.to_end) * added


def prepare(
    queries: Sequence[Array],
    keys: Sequence[Array],
    w: Array,
    reset: Array | None,
    *,
    last_reads_own: bool,
) -> tuple[Chunk, Array]:
    """As `chunk_scores.prepare`."""
    # Whether each query reads after its own token's decay and keys.
    after = (False,) * (len(queries) - last_reads_own) + (True,) * last_reads_own
    if reset is None:
        return _prepare(after, queries, keys, w)
    chunk, scores = _prepare(after, queries, keys, jnp.where(reset, 0, w))
    document = jnp.cumsum(reset, reset.ndim - 2, jnp.int32)
    of_queries, of_keys = (jnp.concatenate([document] * len(x), -2) for x in (queries, keys))
    last = document[..., -1:, :]
    decay = jnp.where(last == 0, chunk.decay, 0)
    chunk = chunk._replace(decay=decay, reading=of_queries == 0, writing=of_keys == last)
    return chunk, jnp.where(of_queries == of_keys.mT, scores, 0)


class _Saved(NamedTuple):
    """What the gradient needs. Queries and keys are named after the middle that they refer to."""

    w: Array
    limited: Array
    g: Array
    first: Array
    second: Array
    queries_1: Array
    early_keys_1: Array
    late_queries_2: Array
    keys_2: Array


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _prepare(after: Sequence[bool], *operands: Any) -> tuple[Chunk, Array]:
    return _forward(after, *operands)[0]


def _forward(
    after: Sequence[bool], queries: Sequence[Array], keys: Sequence[Array], w: Array
) -> tuple[tuple[Chunk, Array], _Saved]:
    limited = _limited(w)
    g = times_terms(np.tri(LENGTH), limited, jnp.float32)
    first, second, end = (g[..., i - 1 : i, :] for i in (QUARTER, HALF + QUARTER, LENGTH))

    def decayed(kinds: Sequence[Array], exponents: Sequence[Array], rows: slice) -> Array:
        x, exponent = (stacked([x[..., rows, :] for x in xs]) for xs in (kinds, exponents))
        x = x.astype(jnp.float32) * jnp.exp(exponent)
        # XLA may skip a mere cast, and the gradient counts on this rounding.
        return lax.collapse(lax.reduce_precision(x, 8, 7).astype(jnp.bfloat16), -3, -1)

    queries_1 = decayed(queries, [x - first for x in _moments(after, g)], _ALL)
    early_keys_1 = decayed(keys, [first - g] * len(keys), _EARLY)
    late_queries_2 = decayed(queries, [x - second for x in _moments(after, g)], _LATE)
    keys_2 = decayed(keys, [second - g] * len(keys), _ALL)

    def placed(products: Array, rows: slice, columns: slice) -> Array:
        batch, kinds = w.shape[:-2], (len(queries), len(keys))
        sizes = kinds[0], rows.stop - rows.start, kinds[1], columns.stop - columns.start
        widths = [(0, 0)] * (len(batch) + 1) + [(rows.start, 0), (0, 0), (0, LENGTH - sizes[3])]
        products = jnp.pad(reshaped(products, len(batch), (*batch, *sizes)), widths)
        return reshaped(products, len(batch), (*batch, *(count * LENGTH for count in kinds)))

    early = placed(_dot(queries_1, early_keys_1, "ik,jk"), _ALL, _EARLY)
    late = placed(_dot(late_queries_2, keys_2, "ik,jk"), _LATE, _ALL)
    scores = jnp.where(constant(np.arange(len(keys) * LENGTH) % LENGTH < HALF, w), early, late)
    scores = jnp.where(constant(_reaches(after, len(keys)), w), scores, 0)
    # Without the barrier, each chunk's would take kernels of their own.
    decays = lax.optimization_barrier([jnp.exp(x).mT for x in (first, end - second, end)])
    saved = _Saved(w, limited, g, first, second, queries_1, early_keys_1, late_queries_2, keys_2)
    return (Chunk(queries_1, keys_2, *decays), scores), saved


def _backward(after: Sequence[bool], saved: _Saved, cotangents: tuple[Chunk, Array]) -> Any:
    """A pair of tokens adds to the gradient of w at the one and takes it back at the other.

    What is left for a steep decay is tiny, so both must be the same product in float32. Hence each
    half takes its gradients from its own factoring, summed from its own end of the chunk.
    """
    (d_chunk, d_scores), (w, limited, g, first, second, *_) = cotangents, saved
    batch, key_kinds = w.shape[:-2], d_scores.shape[-1] // LENGTH
    d_scores = jnp.where(constant(_reaches(after, key_kinds), w), d_scores, 0)
    d_scores = reshaped(d_scores, len(batch), (*batch, len(after), LENGTH, key_kinds, LENGTH))

    def through(rows: slice, columns: slice, x: Array, axes: str) -> Array:
        block = d_scores[..., rows, :, columns]
        shape = *batch, len(after) * block.shape[-3], key_kinds * block.shape[-1]
        return _dot(reshaped(block, len(batch), shape), x, axes, jnp.float32)

    def kinds(x: Array, rows: int = LENGTH) -> Sequence[Array]:
        return [y.astype(jnp.float32) for y in jnp.split(x, x.shape[-2] // rows, -2)]

    def joined(early: Sequence[Array], late: Sequence[Array]) -> list[Array]:
        halves = zip(early, late, strict=True)
        return [_shifted(x, 0, HALF) + _shifted(y, HALF, 0) for x, y in halves]

    d_queries = joined(
        kinds(through(_EARLY, _EARLY, saved.early_keys_1, "ik,kj"), HALF),
        kinds(through(_LATE, _ALL, saved.keys_2, "ik,kj"), HALF),
    )
    d_keys = joined(
        kinds(through(_ALL, _EARLY, saved.queries_1, "ki,kj"), HALF),
        kinds(through(_LATE, _LATE, saved.late_queries_2, "ki,kj"), HALF),
    )
    queries_1, keys_2 = kinds(saved.queries_1), kinds(saved.keys_2)
    queries = joined([x[..., _EARLY, :] for x in queries_1], kinds(saved.late_queries_2, HALF))
    keys = joined(kinds(saved.early_keys_1, HALF), [x[..., _LATE, :] for x in keys_2])
    d_reads, d_writes = kinds(d_chunk.queries), kinds(d_chunk.keys)

    def of_keys(xs: Sequence[Array], gradients: Sequence[Array]) -> Array:
        return reduce(jnp.add, map(jnp.multiply, xs, gradients))

    def of_queries(xs: Sequence[Array], gradients: Sequence[Array]) -> Array:
        """A query that reads before its token's decay counts for the token before."""
        terms = zip(map(jnp.multiply, xs, gradients), after, strict=True)
        return reduce(jnp.add, (x if own else _shifted(x, -1, 1) for x, own in terms))

    earlier, is_late = np.tri(LENGTH, k=-1), np.arange(LENGTH)[:, None] >= HALF
    pairs = cut(of_queries(queries, d_queries) - of_keys(keys, d_keys), HALF)
    within_halves = np.stack([-earlier[_EARLY, _EARLY], 1 - earlier[_LATE, _LATE]])
    pairs = lax.collapse(times_terms(within_halves, pairs), -3, -1).astype(w.dtype)
    with_state = stacked([of_queries(queries_1, d_reads), of_keys(keys_2, d_writes)])
    with_state = lax.collapse(with_state.astype(jnp.bfloat16), -3, -1)
    with_state = times_terms(np.hstack([1 - earlier, earlier]), with_state)
    dw = pairs.astype(jnp.float32) + with_state.astype(jnp.float32)
    dw += d_chunk.decay.mT * jnp.exp(g[..., -1:, :])
    # Where w was limited, the decay still changes by as much as the true one would.
    dw *= jnp.exp(w.astype(jnp.float32) - limited.astype(jnp.float32))

    middle = jnp.where(constant(is_late, w), second, first)
    d_queries = [
        (jnp.exp(moment - middle) * x + jnp.exp(moment - first) * read).astype(jnp.bfloat16)
        for moment, x, read in zip(_moments(after, g), d_queries, d_reads, strict=True)
    ]
    d_keys = [
        (jnp.exp(middle - g) * x + jnp.exp(second - g) * write).astype(jnp.bfloat16)
        for x, write in zip(d_keys, d_writes, strict=True)
    ]
    return tuple(d_queries), tuple(d_keys), dw.astype(w.dtype)


_prepare.defvjp(_forward, _backward)


def _limited(w: Array) -> Array:
    """The fewer steep steps a quarter has, the steeper each may be: 7 if all are, and up to 14.

    The gradient of a steeper one would drown in rounding. The first step may always be 11, since
    the state's gradient is small beside what that step lets through.
    """
    quarters = cut(w, QUARTER)
    steep = jnp.minimum(quarters.astype(jnp.float32) * (-QUARTER / QUARTER_RANGE), 1)
    floor = -QUARTER_RANGE / jnp.maximum(steep.sum(-2, keepdims=True), QUARTER // 2)
    at_first = constant((-11 * np.eye(LENGTH, 1)).reshape(-1, QUARTER, 1).astype(w.dtype), quarters)
    return lax.collapse(jnp.maximum(quarters, jnp.minimum(floor.astype(w.dtype), at_first)), -3, -1)


def _moments(after: Sequence[bool], g: Array) -> list[Array]:
    """g when each query reads."""
    return [g if own else _shifted(g, 1, -1) for own in after]


def _reaches(after: Sequence[bool], key_kinds: int) -> np.ndarray:
    return np.block([[np.tri(LENGTH, k=own - 1, dtype=bool)] * key_kinds for own in after])


def _shifted(x: Array, above: int, below: int) -> Array:
    """Adds rows of zeros, or with a negative count removes rows."""
    widths = [(0, 0, 0)] * (x.ndim - 2) + [(above, below, 0), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
