"""Inputs, floors, errors and measurements for the recurrences and their steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_rwkv
from benchmarks.rows import Row
from benchmarks.timing import milliseconds

Flags = dict[str, Any]
Result = dict[str, Any]

PATTERN_LENGTH = 8191  # Vectors; a prime, so that no two heads or rows line up.
WINDOW = 256  # Tokens checked. As many before them rebuild the state: the rest has decayed away.
CHAIN_BELOW_BYTES = 600e6  # About 0.2 ms. Smaller calls are chained, each on its own buffers.
MAX_CHAIN = 8
STEPS = 8
PARAMETERS = {7: (), 6: (4,), 5: (1, 4), 4: (0, 3)}  # By version, the positions of u and the like.


@functools.cache
def _pattern(version: int, size: int) -> list[Array]:
    """The op's inputs and dy. WKV-7's are distributed as in its layer."""
    rng = np.random.default_rng(0)
    r, w, k, v, key, dy = rng.standard_normal((6, PATTERN_LENGTH, size), np.float32)
    if version < 7:
        inputs = (r, -np.exp(2 * w - 2), k, v, key, dy)
        return [jax.device_put(x) for x in inputs[version == 4 :]]
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    w = -math.exp(-0.5) / (1 + np.exp(w))
    b = key * rng.random(key.shape, np.float32)
    return [jax.device_put(x) for x in (r, w, k, v, -key, b, dy)]


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _lay_out(pattern: Array, offset: int, shape: tuple[int, ...], dtype: str) -> Array:
    index = (offset + jnp.arange(math.prod(shape[:-1]))) % PATTERN_LENGTH
    return pattern.astype(dtype)[index].reshape(shape)


def make_inputs(row: Row, offset: int = 0) -> list[Array]:
    """The op's inputs and dy, laid out on the device. What all tokens share is float32."""
    if row.decay_by:
        return _make_delta_inputs(row, offset)
    arrays, patterns = [], [*_pattern(row.version, row.shape[-1])]
    if row.steep:
        patterns[1] = _pattern(6, row.shape[-1])[1]
    for position, pattern in enumerate(patterns):
        shape, dtype = row.shape, row.decay_dtype if position == 1 else None
        if position in PARAMETERS[row.version]:
            shape, dtype = shape[-2:], "float32"
        x = _lay_out(pattern, offset, shape, dtype or row.dtype)
        arrays.append(x.reshape(*shape[:-2], -1) if row.version == 4 else x)
    return arrays


def _make_delta_inputs(row: Row, offset: int) -> list[Array]:
    """Keys have unit length. The log decay is -A softplus(normal - 4), with A from 1 to 16."""
    *_, heads, size = row.shape
    normal, _, other, v, k, _, dy = _pattern(7, size)
    q, k, v, dy = (
        _lay_out(x, offset, row.shape, row.dtype) for x in (normal / size**0.5, k, v, dy)
    )
    by_head = (*row.shape[:-1], 1)
    beta = _lay_out(jax.nn.sigmoid(other[:, :1]), offset, by_head, "float32")[..., 0]
    if row.steep:
        return [q, k, v, _lay_out(_pattern(6, size)[1], offset, row.shape, "float32"), beta, dy]
    shape = row.shape if row.decay_by == "channel" else by_head
    w = _lay_out(jax.nn.softplus(other[:, -shape[-1] :] - 4), offset, shape, "float32")
    # The last head, which is checked, forgets soonest.
    w = w * -np.linspace(16, 1, heads, dtype=np.float32)[::-1].reshape(*[1] * (w.ndim - 2), -1, 1)
    return [q, k, v, w if row.decay_by == "channel" else w[..., 0], beta, dy]


def _make_state(row: Row, rows: int) -> Array:
    heads, size = row.shape[-2:]
    normal = _pattern(7, size)[0]
    if row.version == 4:  # q must be positive.
        return _lay_out(1 + abs(normal), 0, (rows, 3, heads, size), "float32").reshape(rows, 3, -1)
    return _lay_out(normal, 0, (rows, heads, size, size), "float32")


def _last_head(row: Row, x: Array, head_axis: int = -2) -> np.ndarray:
    """In float64. WKV-4's is its last N channels."""
    axis, count = (-1, row.shape[-1]) if row.version == 4 else (head_axis, 1)
    x = jax.lax.slice_in_dim(x, x.shape[axis] - count, None, axis=axis % x.ndim)
    return np.asarray(x).astype(np.float64)


def _make_flags(row: Row) -> Flags:
    if row.document_length is None:
        return {}
    batch, time = row.shape[:2]
    rng = np.random.default_rng(1)
    lengths = time - rng.integers(1, time // 50 + 2, (batch, 1))
    reset = rng.random((batch, time)) < 1 / row.document_length
    return {"mask": jax.device_put(np.arange(time) < lengths), "reset": jax.device_put(reset)}


def with_backward(forward: Callable[..., Array]) -> Callable[..., list[Array]]:
    """Returns y and every gradient, so that XLA can drop nothing."""

    def run(*arrays: Array, **flags: Array) -> list[Array]:
        y, pull_back = jax.vjp(functools.partial(forward, **flags), *arrays[:-1])
        return [y, *pull_back(arrays[-1])]

    return run


def measure(row: Row, bandwidth: float) -> Result:
    return (_measure_step if row.is_step else _measure_sequence)(row, bandwidth)


def _output_of(row: Row, implementation: str) -> Callable[..., Array]:
    op = functools.partial(getattr(jax_rwkv, row.op), implementation=implementation)
    return lambda *inputs, **flags: op(*inputs, **flags)[0]


def _measure_sequence(row: Row, bandwidth: float) -> Result:
    forward = _output_of(row, row.implementation)
    arrays, flags = make_inputs(row), _make_flags(row)
    # dy has y's size. The backward pass reads the inputs and dy, and writes the gradients.
    forward_bytes = sum(x.nbytes for x in arrays)
    total_bytes = 3 * forward_bytes - arrays[-1].nbytes
    is_short = forward_bytes < CHAIN_BELOW_BYTES and not row.decay_by
    chain = MAX_CHAIN if is_short and row.implementation == "cuda" else 1
    copies = [arrays, *(make_inputs(row, offset) for offset in range(1, chain))]
    return measure_jax(row, forward, forward, copies, flags) | {
        "floor_ms": [1e3 * size / bandwidth for size in (forward_bytes, total_bytes)]
    }


def measure_jax(
    row: Row,
    infer: Callable[..., Array],
    train: Callable[..., Array],
    copies: Sequence[Sequence[Array]],
    flags: Flags,
    raw_decay: bool = False,
) -> Result:
    """Times `infer`, and `train` with its backward pass, on each of `copies` in one program."""

    def compile_chain(function: Callable[..., Any], count: int) -> Any:
        chain = jax.jit(lambda copies, flags: [function(*arrays, **flags) for arrays in copies])
        return chain.lower(copies[:count], flags).compile()

    times, results = [], []
    sample = tail if row.version == 7 else functools.partial(_last_head, row)
    for function in (lambda *arrays, **flags: [infer(*arrays[:-1], **flags)], with_backward(train)):
        program = compile_chain(function, len(copies))
        times.append(milliseconds(functools.partial(program, copies, flags)) / len(copies))
        results.append([sample(x) for x in program(copies, flags)[0]])
    single = program if len(copies) == 1 else compile_chain(with_backward(train), 1)
    if row.version == 7:
        errors = sequence_errors(copies[0], flags, results[0][0], results[1], raw_decay, row.op)
    else:
        errors = _whole_head_errors(row, copies[0], flags, results[0][0], results[1])
    return {
        "ms": times,
        "error": errors,
        "extra_bytes": single.memory_analysis().temp_size_in_bytes,
    }


def _whole_head_errors(
    row: Row,
    arrays: Sequence[Array],
    flags: Flags,
    inferred: np.ndarray,
    trained: Sequence[np.ndarray],
) -> list[float]:
    """A tail will not do where a decay is weak for good, or a gradient sums over all tokens."""
    inputs, flags = [_last_head(row, x) for x in arrays], jax.device_get(flags)
    definition = jax.jit(with_backward(_output_of(row, "reference")))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(definition(*inputs, **flags))
    return _worst_errors([inferred, *trained], expected)


def tail(x: Array) -> np.ndarray:
    """The end of the last row's last head, in float64."""
    return np.asarray(_tail(x)).astype(np.float64)


_tail = jax.jit(lambda x: x[-1:, -2 * WINDOW :, -1:])


@functools.partial(jax.jit, static_argnames=("raw_decay", "op"))
def _definition(arrays: Sequence[Array], flags: Flags, raw_decay: bool, op: str) -> list[Array]:
    def forward(r: Array, w: Array, *rest: Array, **flags: Any) -> Array:
        w = -jnp.exp(w) if raw_decay else w
        return getattr(jax_rwkv, op)(r, w, *rest, **flags, implementation="reference")[0]

    return with_backward(forward)(*arrays, **flags)


def sequence_errors(
    arrays: Sequence[Array],
    flags: Flags,
    inferred: np.ndarray,
    trained: Sequence[np.ndarray],
    raw_decay: bool = False,
    op: str = "wkv7",
) -> list[float]:
    """The worse error of the two y, and that of the worst gradient, from tails of the results."""
    inputs = [tail(x) for x in arrays]
    real = np.ones(inputs[0].shape[:2], bool)
    flags = {"mask": real, "reset": ~real} | {
        name: np.asarray(x)[-1:, -2 * WINDOW :] for name, x in flags.items()
    }
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(_definition(inputs, flags, raw_decay, op))
    return _worst_errors(*([x[:, -WINDOW:] for x in xs] for xs in ([inferred, *trained], expected)))


def _worst_errors(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[float]:
    """`expected` is y and the gradients; `actual` has the y of inference in front of those."""
    errors = [_error(*pair) for pair in zip(actual, [expected[0], *expected], strict=True)]
    return [float(np.max(errors[:2])), float(np.max(errors[2:]))]


def _error(x: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(x - reference) / np.linalg.norm(reference))


def _measure_step(row: Row, bandwidth: float) -> Result:
    batch, step = row.shape[0], getattr(jax_rwkv, row.op)
    tokens = [make_inputs(row, offset)[:-1] for offset in range(STEPS)]
    rows = batch * (row.pool_factor or 1)
    places = np.random.default_rng(1).permutation(rows)[:batch] if row.pool_factor else range(batch)
    slots = jax.device_put(np.asarray(places, np.int32)) if row.pool_factor else None
    state = _make_state(row, rows)

    def decode(state: Any, tokens: Any, slots: Any, implementation: Any) -> tuple[Any, Any]:
        outputs = []
        for token in tokens:
            y, state = step(*token, state, slots=slots, implementation=implementation)
            # As in decoding, each step's state goes to memory.
            state = jax.lax.optimization_barrier(state)
            outputs.append(y)
        return state, outputs

    def last_state() -> np.ndarray:
        return _last_head(row, state[places[-1]][None], head_axis=1)

    def last_row(x: Array) -> np.ndarray:
        if row.decay_by:
            return _last_head(row, x[-1:], head_axis=1)
        return _last_head(row, x[-1:] if x.ndim == tokens[0][2].ndim else x)

    chain = functools.partial(decode, implementation=row.implementation)
    program: Any = jax.jit(chain, donate_argnums=0).lower(state, tokens, slots).compile()
    start = last_state(), jax.tree.map(last_row, tokens)
    state, outputs = program(state, tokens, slots)
    actual = last_state(), last_row(outputs[-1])
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected_state, expected_y = jax.device_get(decode(*start, None, "reference"))

    def call() -> Any:
        nonlocal state
        state, outputs = program(state, tokens, slots)
        return outputs

    moved = 2 * state.nbytes * batch // rows + sum(x.nbytes for x in tokens[0]) + outputs[0].nbytes
    return {
        "ms": [milliseconds(call) / STEPS],
        "floor_ms": [1e3 * moved / bandwidth],
        "error": [float(np.max([*map(_error, actual, (expected_state, expected_y[-1]))]))],
        "extra_bytes": program.memory_analysis().temp_size_in_bytes,
    }
