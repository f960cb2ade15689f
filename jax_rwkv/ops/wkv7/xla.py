"""WKV-7 as a scan over chunks of matrix products, for any decay.

Within a chunk, token s reaches a later token t through the decay between them. The usual
factoring, exp(g[t]) * exp(-g[s]) with g the running sum of w, overflows, and g loses weak steps
that follow a strong one. Here a chunk is built by merging blocks of 1, 2, 4... tokens, and a pair
is factored at the border between the two blocks that it joins. Both factors are then at most 1,
and no sum of w is ever subtracted from another.

Each token reads the old state with two queries, a and r, and writes with two keys, b and k. Its
values are u, which is what a read, and v. Arrays with 2L rows interleave them token by token.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rwkv.ops._dispatch import default_device
from jax_rwkv.ops._recurrence import keep, or_empty


class Schedule(NamedTuple):
    chunk: int  # Tokens per update of the state; a power of two.
    span: int  # Chunks whose state-free part is computed together.
    widen_first: bool  # Whether 16-bit arrays become float32 outside the loop.


# A CPU wants its working set in cache; an accelerator wants few, large kernels. On a CPU,
# XLA converts all of a 16-bit array whenever a loop writes a slice of it.
CPU_SCHEDULE = Schedule(chunk=16, span=1, widen_first=True)
ACCELERATOR_SCHEDULE = Schedule(chunk=32, span=16, widen_first=False)


class _Block(NamedTuple):
    """L consecutive tokens, with all that can be known without the state."""

    queries: Array  # [2L, N], decayed from the block's start.
    keys: Array  # [2L, N], decayed to its end.
    scores: Array  # [2L, 2L]: each query with each key of an earlier token.
    inverse: Array  # [L, L]: (I - scores of a with b)^-1.
    log_decay: Array  # [1, N], over the whole block.


def sequence(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    """Same arguments and results as `reference.sequence`."""
    if schedule is None:  # A guess at the platform will do: it changes only the speed.
        schedule = CPU_SCHEDULE if default_device().platform == "cpu" else ACCELERATOR_SCHEDULE
    state = or_empty(state, r, "THN")
    *batch, length, heads, size = r.shape
    time = len(batch)
    chunk = min(schedule.chunk, 1 << (length - 1).bit_length())
    spans = -(-length // (chunk * schedule.span))
    chunks = -(-length // (chunk * spans))
    padded = spans * chunks * chunk

    def split(x: Array) -> Array:  # [..., T, H, N] -> [spans, chunks, ..., H, L, N]
        x = jnp.pad(x, [(0, padded - length if axis == time else 0) for axis in range(x.ndim)])
        x = x.reshape(*batch, spans, chunks, chunk, *x.shape[-2:])
        return jnp.moveaxis(x, (time, time + 1), (0, 1)).swapaxes(-2, -3)

    inputs = [split(keep(mask, x)) for x in (r, w, k, v, a, b)]
    if schedule.widen_first:
        inputs = [x.astype(state.dtype) for x in inputs]
    resets = None if reset is None else split(reset[..., None, None])
    final, y = lax.scan(jax.checkpoint(_run_span, prevent_cse=False), state, (inputs, resets))
    y = jnp.moveaxis(y.swapaxes(-2, -3), (0, 1), (time, time + 1))
    y = y.reshape(*batch, padded, heads, size)[..., :length, :, :].astype(r.dtype)
    if mask is not None:  # Zero inputs would still spread a NaN within the state.
        final = jnp.where(mask.any(-1)[..., None, None, None], final, state)
    return keep(mask, y), final


def _run_span(state: Array, span: tuple[list[Array], Array | None]) -> tuple[Array, Array]:
    inputs, reset = span
    dtype = inputs[0].dtype
    # HIGH is TF32 on a GPU and three passes on a TPU: finer than either 16-bit type.
    precision = lax.Precision.HIGH if dtype.itemsize == 2 else lax.Precision.HIGHEST
    r, w, k, v, a, b = (x.astype(state.dtype) for x in inputs)
    health = None
    if reset is not None:
        (r, w, k, v, a, b), health = _quarantine(r, w, k, v, a, b, reset)
        w, a = jnp.where(reset, -jnp.inf, w), jnp.where(reset, 0, a)

    # y reads the new state. Expanding that by one step lets r read the old one, as a does.
    y_own = jnp.sum(r * k, -1, keepdims=True) * v
    r = r * jnp.exp(w) + jnp.sum(r * b, -1, keepdims=True) * a
    block = _merge_tokens(jnp.stack([a, r], -2), jnp.stack([b, k], -2), w, precision)
    scores_b, scores_k = _deal(block.scores, -1)
    reads_v = jnp.matmul(scores_k, v, precision=precision)
    chunks = (block._replace(scores=_deal(scores_b, -2)[1]), reads_v, v, health)
    state, y = lax.scan(partial(_advance, precision), state, chunks)
    return state, (y + y_own).astype(dtype)


def _merge_tokens(queries: Array, keys: Array, w: Array, precision: lax.Precision) -> _Block:
    """Merges L blocks of one token, pair by pair, into one block."""
    dot = partial(jnp.matmul, precision=precision)
    w = w[..., None, :]
    one = jnp.ones_like(w[..., :1])
    blocks = _Block(queries, keys, jnp.broadcast_to(0 * one, (*w.shape[:-2], 2, 2)), one, w)
    while blocks.queries.shape[-3] > 1:
        early, late = map(_Block._make, zip(*(_deal(x, -3) for x in blocks), strict=True))
        scores = dot(late.queries, early.keys.mT)
        scores_ab = _deal(_deal(scores, -1)[0], -2)[0]
        # Block recursion is stable on repeated keys, where repeated squaring is not.
        inverse = dot(late.inverse, dot(scores_ab, early.inverse))
        blocks = _Block(
            jnp.concatenate([early.queries, late.queries * jnp.exp(early.log_decay)], -2),
            jnp.concatenate([early.keys * jnp.exp(late.log_decay), late.keys], -2),
            _lower_triangle(early.scores, scores, late.scores),
            _lower_triangle(early.inverse, inverse, late.inverse),
            early.log_decay + late.log_decay,
        )
    return _Block._make(x.squeeze(-3) for x in blocks)


def _advance(
    precision: lax.Precision,
    state: Array,
    chunk: tuple[_Block, Array, Array, tuple[Array, Array] | None],
) -> tuple[Array, Array]:
    """The serial part of a chunk. Of the block's scores, only those of r with b are left."""
    dot = partial(jnp.matmul, precision=precision)
    block, reads_v, v, health = chunk
    if health is not None:
        spoiled, sees_state = health
        broken = ~jnp.isfinite(state).all((-2, -1), keepdims=True)
        state, spoiled = jnp.where(broken, 0, state), spoiled | (broken & sees_state)
    read_a, read_r = _deal(dot(block.queries, state) + reads_v, -2)
    u = dot(block.inverse, read_a)
    y = read_r + dot(block.scores, u)
    values = jnp.stack([u, v], -2).reshape(block.keys.shape)
    state = jnp.exp(block.log_decay).mT * state + dot(block.keys.mT, values)
    if health is not None:
        poison = jnp.where(spoiled, jnp.nan, 0).astype(y.dtype)
        state, y = state + poison[..., -1:, :], y + poison
    return state, y


def _quarantine(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, reset: Array
) -> tuple[list[Array], tuple[Array, Array]]:
    """Takes out tokens that hold NaN or inf, which a product would carry across documents.

    Returns the inputs and two flags per token: whether it follows such a token in its document,
    so that its output must be made NaN, and whether the state on entry reaches it.
    """
    finite = w < jnp.inf
    for x in (r, k, v, a, b):
        finite &= jnp.isfinite(x)
    sound = finite.all(-1, keepdims=True)
    document = jnp.cumsum(reset, reset.ndim - 2, jnp.int32)
    last_spoiled = lax.cummax(jnp.where(sound, -1, document), reset.ndim - 2)
    inputs = [jnp.where(sound, x, 0) for x in (r, w, k, v, a, b)]
    return inputs, (last_spoiled == document, document == 0)


def _deal(x: Array, axis: int) -> tuple[Array, ...]:
    """The even and the odd entries along an axis."""
    axis %= x.ndim
    x = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
    return jnp.unstack(x, axis=axis + 1)


def _lower_triangle(first: Array, below: Array, second: Array) -> Array:
    top = jnp.concatenate([first, jnp.zeros_like(first)], -1)
    return jnp.concatenate([top, jnp.concatenate([below, second], -1)], -2)
