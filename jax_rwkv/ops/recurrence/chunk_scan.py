"""What the "xla" recurrences share: the scan over chunks, and keeping NaN within its document."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv.ops.checks import state_dtype
from jax_rwkv.ops.recurrence._tokens import keep
from jax_rwkv.ops.recurrence.chunk_scores import Products

Sequential = Callable[..., tuple[Array, Array]]  # (*inputs, state, mask, reset) -> (y, state)
Span = tuple[list[Array], Array | None]  # Inputs and resets, each [chunks, ..., H, L, N].


class Schedule(NamedTuple):
    chunk: int  # Tokens per update of the state; a power of two.
    span: int  # Chunks whose state-free part is computed together.
    levels_at_once: bool  # See `chunk_scores.prepare`.
    widen_first: bool  # Whether 16-bit arrays become float32 outside the loop.


# A CPU wants its working set in cache; an accelerator wants few, large kernels. On a CPU,
# XLA converts all of a 16-bit array whenever a loop writes a slice of it.
CPU_SCHEDULE = Schedule(chunk=16, span=1, levels_at_once=True, widen_first=True)
ACCELERATOR_SCHEDULE = Schedule(chunk=32, span=8, levels_at_once=False, widen_first=False)


def by_platform(by_chunks: Sequential, by_tokens: Sequential | None = None) -> Sequential:
    """Gives `by_chunks`, after its operands, the schedule of the platform that is lowered for.

    A CPU is fastest `by_tokens` for inference, and for derivatives of a tiny state.
    """

    def run(*operands: Any, **static: Any) -> tuple[Array, Array]:
        def scheduled(schedule: Schedule) -> Sequential:
            return lambda *operands: by_chunks(*operands, schedule, **static)

        def with_cpu(cpu: Sequential) -> Sequential:
            default = scheduled(ACCELERATOR_SCHEDULE)
            return lambda *operands: lax.platform_dependent(*operands, cpu=cpu, default=default)

        chunked = with_cpu(scheduled(CPU_SCHEDULE))
        if by_tokens is None:
            return chunked(*operands)
        inference = with_cpu(partial(by_tokens, **static))
        if _is_tiny(operands[0]):
            return inference(*operands)
        with_chunked_derivative = jax.custom_jvp(inference)
        with_chunked_derivative.defjvp(partial(jax.jvp, chunked))
        return with_chunked_derivative(*operands)

    return run


def _is_tiny(x: Array) -> bool:
    """Whether the state of `x` [..., T, H, N] stays in cache, and one per token is affordable."""
    if not isinstance(x.size, int):
        return False
    time, _, size = x.shape[-3:]
    return size < 64 and x.size * size <= min(time * 2**15, 2**25)


def scan_spans(
    run_span: Callable[[Array, Span], tuple[Array, Array]],
    inputs: Sequence[Array],
    state: Array,
    mask: Array | None,
    reset: Array | None,
    schedule: Schedule,
) -> tuple[Array, Array]:
    """Runs `run_span(state, span) -> (state, y)` over inputs [..., T, H, N].

    Padding reaches it as zeros. The backward pass keeps a state per span and recomputes the rest.
    `y` has the first input's dtype; its heads and their size are the span's choice.
    """
    *batch, length, _, _ = inputs[0].shape
    time, dtype = len(batch), inputs[0].dtype
    chunk, chunks = schedule.chunk, schedule.span
    spans = -(-length // (chunk * chunks))
    if isinstance(length, int):  # A known length needs less padding than a symbolic one.
        chunk = min(chunk, max(2, 1 << (length - 1).bit_length()))
        chunks = -(-length // (chunk * spans))
    padded = spans * chunks * chunk

    def split(x: Array) -> Array:  # [..., T, H, N] -> [spans, chunks, ..., H, L, N]
        x = jnp.pad(x, [(0, padded - length if axis == time else 0) for axis in range(x.ndim)])
        x = x.reshape(*batch, spans, chunks, chunk, *x.shape[-2:])
        return jnp.moveaxis(x, (time, time + 1), (0, 1)).swapaxes(-2, -3)

    inputs = [split(keep(mask, x)) for x in inputs]
    if schedule.widen_first:
        inputs = [x.astype(state.dtype) for x in inputs]
    resets = None if reset is None else split(reset[..., None, None])
    final, y = lax.scan(jax.checkpoint(run_span, prevent_cse=False), state, (inputs, resets))
    y = jnp.moveaxis(y.swapaxes(-2, -3), (0, 1), (time, time + 1))
    y = y.reshape(*batch, padded, *y.shape[-2:])[..., :length, :, :].astype(dtype)
    if mask is not None:  # Zero inputs would still spread a NaN within the state.
        final = jnp.where(mask.any(-1)[..., None, None, None], final, state)
    return keep(mask, y), final


def products_for(dtype: DTypeLike) -> Products:
    """Decayed keys need the range of bfloat16, so float16 gets TF32, or three passes on a TPU."""
    if dtype == jnp.bfloat16:
        return Products(dtype, lax.Precision.DEFAULT)
    precision = lax.Precision.HIGH if dtype == jnp.float16 else lax.Precision.HIGHEST
    return Products(state_dtype(dtype), precision)


class Health(NamedTuple):
    """Two flags per token, [..., L, 1]."""

    spoiled: Array  # It is or follows a token that holds NaN or inf, in the same document.
    sees_state: Array  # The state on entry to the chunk reaches it.


def quarantine(w: Array, others: Sequence[Array], reset: Array) -> tuple[list[Array], Health]:
    """Zeroes tokens that hold NaN or inf, which a product would carry across documents."""
    sound = (w < jnp.inf).all(-1, keepdims=True)
    for x in others:
        sound &= jnp.isfinite(x).all(-1, keepdims=True)
    document = jnp.cumsum(reset, reset.ndim - 2, jnp.int32)
    last_spoiled = lax.cummax(jnp.where(sound, -1, document), reset.ndim - 2)
    inputs = [jnp.where(sound, x, 0) for x in (w, *others)]
    return inputs, Health(last_spoiled == document, document == 0)


def scan_chunks(
    advance: Callable[..., tuple[Array, Array]],
    state: Array,
    chunks: Sequence[object],
    health: Health | None,
) -> tuple[Array, Array]:
    """Runs `advance(state, *chunk) -> (state, y)` on each chunk, and puts back any NaN."""

    @jax.jit  # So that it is traced and differentiated once, not for each chunk.
    def guarded(state: Array, step: tuple[Sequence[object], Health | None]) -> tuple[Array, Array]:
        chunk, health = step
        if health is None:
            return advance(state, *chunk)
        broken = ~jnp.isfinite(state).all((-2, -1), keepdims=True)
        state, y = advance(jnp.where(broken, 0, state), *chunk)
        spoiled = health.spoiled | (broken & health.sees_state)
        poison = jnp.where(spoiled, jnp.nan, 0).astype(y.dtype)
        return state + poison[..., -1:, :], y + poison

    # Unrolled, since a scan would copy each slice.
    outputs = []
    leaves, structure = jax.tree.flatten((chunks, health))
    for step in zip(*map(jnp.unstack, leaves), strict=True):
        state, y = guarded(state, jax.tree.unflatten(structure, step))
        outputs.append(y)
    return state, jnp.stack(outputs)
