"""How the tokens of a chunk reach each other, for any decay, as matrix products.

Token s reaches a later token t through the decay between them. The usual factoring,
exp(g[t]) * exp(-g[s]) with g the running sum of w, overflows, and g loses weak steps that follow a
strong one. Here a chunk is cut into halves, quarters and so on, a level for each length, and a pair
is factored at the first cut that parts it. Both factors are then at most 1, and no sum of w is ever
subtracted from another, so the gradient of a strong decay is as accurate as that of a weak one.

A token has Q queries, which read the old state, and K keys: K arrays [L, N], or one [K L, N]. K is
Q or 1.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype

VANISHING_LOG_DECAY = -1e4  # Its exponential is 0, and unlike -inf it may be multiplied by 0.


@dataclasses.dataclass(frozen=True)
class Products:
    """Matrix products whose operands, and by default results, are rounded to `dtype`."""

    dtype: DTypeLike
    precision: lax.Precision

    def __call__(
        self, x: Array, y: Array, axes: str = "ik,kj", out: DTypeLike | None = None
    ) -> Array:
        return jnp.einsum(
            f"...{axes.replace(',', ',...')}->...ij",
            x.astype(self.dtype),
            y.astype(self.dtype),
            precision=self.precision,
            preferred_element_type=out or self.dtype,
        )


class Chunk(NamedTuple):
    """All that can be known of a chunk without the state."""

    queries: Array  # [Q L, N], decayed from its start.
    keys: Array  # [K L, N], decayed to its end.
    decay: Array  # [N, 1], over all of it.

    def read(self, state: Array, dot: Products) -> Array:
        """What the queries find in the state on entry."""
        return dot(self.queries, state).astype(state.dtype)

    def write(self, state: Array, values: Array, dot: Products) -> Array:
        """The state on leaving, given the keys' values."""
        return self.decay * state + dot(self.keys, values, "ki,kj", state.dtype)


def constant(value: Any, like: Array) -> Array:
    """A NumPy array with as many axes as `like`."""
    return lax.expand_dims(value, range(like.ndim - np.ndim(value)))


def levels(length: int) -> list[int]:
    return [1 << power for power in range(length.bit_length() - 1)]


def parted_at(level: int, length: int) -> np.ndarray:
    """[t, s]: whether s < t, and a cut into pieces of `level` tokens is the first to part them."""
    t, s = np.ogrid[:length, :length]
    parted: np.ndarray = (t > s) & ((t ^ s) // level == 1)
    return parted


def prepare(
    queries: Sequence[Array],
    keys: Sequence[Array],
    w: Array,
    reset: Array | None,
    dot: Products,
    *,
    last_reads_own: bool,
    at_once: bool,
) -> tuple[Chunk, Array]:
    """Also returns the scores, [..., Q L, K L]: each query with each key of an earlier token.

    If `last_reads_own`, the last query reads the new state, so its token's keys count too. The
    others must be 0 at a reset. All levels `at_once` take the fewest operations, and one by one
    the fewest bytes.
    """
    length, kinds, wide = w.shape[-2], (len(queries), len(keys)), state_dtype(dot.dtype)
    if reset is not None:
        w = jnp.where(reset, -jnp.inf, w)
    scores = jnp.zeros((), dot.dtype)
    if last_reads_own:
        last = queries[-1].astype(wide)
        queries = [*queries[:-1], last * jnp.exp(w.astype(wide))]
        own = [diagonal(jnp.sum(last * x.astype(wide), -1, keepdims=True), dot.dtype) for x in keys]
        above = [(0, 0)] * (w.ndim - 2) + [((len(queries) - 1) * length, 0), (0, 0)]
        scores = jnp.pad(jnp.concatenate(own, -1), above)
    from_start, to_end, by_level = (_all_levels if at_once else _each_level)(queries, keys, w, dot)
    for level, products in zip(levels(length), by_level, strict=True):
        parted = np.tile(parted_at(level, length), kinds)
        scores = jnp.where(constant(parted, w), products, scores)
    decay = jnp.exp(w.astype(wide).sum(-2))[..., None]
    return Chunk(from_start, to_end, decay), scores


def diagonal(column: Array, dtype: DTypeLike) -> Array:
    """[..., L, 1] to [..., L, L]."""
    return jnp.where(
        constant(np.eye(column.shape[-2], dtype=bool), column), column.astype(dtype), 0
    )


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def inverse(lower: Array, dot: Products) -> Array:
    """(I - lower)^-1 by block elimination. Repeated squaring would not survive repeated keys."""
    length = lower.shape[-1]
    identity = constant(np.eye(length, dtype=lower.dtype), lower)
    for level in levels(length):  # Each late piece takes in the rows of the early one beside it.
        parted = constant(parted_at(level, length).astype(lower.dtype), lower)
        lower = dot(lower * parted + identity, lower)  # XLA would not fuse a select into it.
    return lower + identity


@inverse.defjvp
def _inverse_with_change(dot: Products, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x = inverse(*primals, dot)
    return x, dot(x, dot(tangents[0], x))


def times_terms(terms: np.ndarray, w: Array, out: DTypeLike | None = None) -> Array:
    """Multiplies w by a matrix of 0 and 1. A product for each head needs no transposes."""
    per_head = jnp.zeros_like(w[..., :1, :1]) + constant(terms.astype(w.dtype), w)
    return jnp.matmul(per_head, w, precision=lax.Precision.HIGHEST, preferred_element_type=out)


def _sums_of(w: Array, terms: Sequence[np.ndarray], dtype: DTypeLike) -> list[Array]:
    """Multiplies w by each of these matrices of 0 and 1."""
    if w.dtype == jnp.float16:  # Too narrow for the gradients of these sums.
        w = w.astype(jnp.float32)
    w = jnp.maximum(w, VANISHING_LOG_DECAY)
    sums = times_terms(np.concatenate(terms), w).astype(dtype)
    return jnp.split(sums, np.cumsum([len(x) for x in terms[:-1]]), -2)


def _follows_cut(level: int, length: int) -> np.ndarray:
    late: np.ndarray = np.arange(length) // level % 2 == 1
    return late


def _up_to_cut(level: int, length: int) -> np.ndarray:
    """[t, j]: whether j lies between t and its cut."""
    t, j = np.ogrid[:length, :length]
    between: np.ndarray = (t // level == j // level) & np.where(t // level % 2, j < t, j > t)
    return between


def _up_to_edges(length: int) -> list[np.ndarray]:
    earlier = np.tri(length, k=-1, dtype=bool)
    return [earlier, earlier.T]


def cut(x: Array, *sizes: int) -> Array:
    """Splits the rows into pieces of these sizes."""
    return x.reshape(*x.shape[:-2], x.shape[-2] // math.prod(sizes), *sizes, x.shape[-1])


def stacked(kinds: Sequence[Array]) -> Array:
    """To [..., kind, L, N]. Unlike jnp.stack, XLA fuses it with its inputs."""
    first, *others = (x[..., None, :, :] for x in kinds)
    kind = constant(np.arange(len(kinds))[:, None, None], first)
    for index, x in enumerate(others, 1):
        first = jnp.where(kind == index, x, first)
    return first


def reshaped(x: Array, kept: int, shape: Sequence[int]) -> Array:
    """Keeps the sharding of the first axes, which JAX cannot always infer."""
    sharding = jax.typeof(x).sharding
    explicit = sharding.update(spec=sharding.spec[:kept]) if sharding.mesh.explicit_axes else None
    return lax.reshape(x, shape, out_sharding=explicit)


def _all_levels(
    queries: Sequence[Array], keys: Sequence[Array], w: Array, dot: Products
) -> tuple[Array, Array, Sequence[Array]]:
    """One product, whose rows are the queries that follow a cut and the keys before one.

    It stacks where it could broadcast: on a CPU, jaxlib 0.10.2 can crash on that one's gradient.
    """
    length, wide = w.shape[-2], state_dtype(dot.dtype)
    terms = np.concatenate([_up_to_cut(level, length) for level in levels(length)])
    at_cuts, from_start, to_end = _sums_of(w, [terms, *_up_to_edges(length)], wide)

    def decayed(kinds: Iterable[Array], exponent: Array) -> Array:
        factor = jnp.exp(exponent)
        return jnp.concatenate([(x.astype(wide) * factor).astype(dot.dtype) for x in kinds], -2)

    def rows(query: Array, key: Array) -> Array:
        late = (constant(_follows_cut(level, length)[:, None], w) for level in levels(length))
        return jnp.stack([jnp.where(x, query.astype(wide), key.astype(wide)) for x in late], -3)

    both = decayed(map(rows, queries, itertools.cycle(keys)), cut(at_cuts, length))
    products = jnp.unstack(dot(both, both[..., : len(keys) * length, :], "ik,jk"), axis=-3)
    return decayed(queries, from_start), decayed(keys, to_end), products


def _each_level(
    queries: Sequence[Array], keys: Sequence[Array], w: Array, dot: Products
) -> tuple[Array, Array, Sequence[Array]]:
    """A product for each level, of the queries that follow a cut with the keys before one."""
    length, wide = w.shape[-2], state_dtype(dot.dtype)
    terms = [
        _up_to_cut(level, length)[_follows_cut(level, length) == late]
        for level in levels(length)[1:]  # Neighbours have no decay between them.
        for late in (True, False)
    ]
    *at_cuts, from_start, to_end = _sums_of(w, [*terms, *_up_to_edges(length)], wide)
    exponents = iter([None, None, *at_cuts])

    def decayed(x: Array, exponent: Array | None) -> Array:
        if exponent is not None:
            x = x.astype(wide) * jnp.exp(exponent)[..., None, :, :]
        return lax.collapse(x.astype(dot.dtype), -3, -1)

    def product(level: int) -> Array:
        late, early = (
            decayed(lax.collapse(cut(x, 2, level)[..., side, :, :], -3, -1), next(exponents))
            for x, side in ((all_queries, 1), (all_keys, 0))
        )
        *batch, rows, _ = late.shape
        columns = early.shape[-2]
        pieces = rows // level, 1, level, columns // level, 1, level
        products = reshaped(dot(late, early, "ik,jk"), len(batch), (*batch, *pieces))
        products = products.repeat(2, -2).repeat(2, -5)
        return reshaped(products, len(batch), (*batch, 2 * rows, 2 * columns))

    all_queries, all_keys = (stacked([x.astype(dot.dtype) for x in xs]) for xs in (queries, keys))
    products = [product(level) for level in levels(length)]
    return decayed(all_queries, from_start), decayed(all_keys, to_end), products
