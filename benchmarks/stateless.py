"""Inputs, floors, errors and measurements for `mm8`, `rope` and mHC, each beside plain XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_rwkv
from benchmarks.rows import StatelessRow
from benchmarks.timing import milliseconds
from jax_rwkv import mhc

Function = Callable[..., Any]
Result = dict[str, Any]

PATTERN_LENGTH = 1_000_003  # A prime, so that no two rows line up.
CHAIN_BYTES = 2e9  # Smaller calls are chained up to about this much, each on its own buffers.
MAX_CHAIN = 24


@functools.cache
def _pattern() -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(PATTERN_LENGTH, np.float32))


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _lay_out(pattern: Array, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
    index = (1009 * offset + jnp.arange(np.prod(shape))) % PATTERN_LENGTH
    return pattern[index].astype(dtype).reshape(shape)


def _inputs(row: StatelessRow, copy: int) -> list[Any]:
    offsets = iter(range(8 * copy, 8 * copy + 8))

    def draw(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
        drawn: Array = _lay_out(_pattern(), next(offsets), shape, dtype)
        return drawn

    if row.op == "mm8":
        return [draw(*row.shape[:2]), jax_rwkv.quantize(draw(*row.shape[1:]))]
    if row.op in ("rope", "mhc.rmsnorm"):
        return [draw(*row.shape)]
    if row.op == "mhc.sinkhorn_knopp":
        return [draw(*row.shape, dtype=jnp.float32)]
    tokens, n, channels = row.shape
    x, y = functools.partial(draw, *row.shape), functools.partial(draw, tokens, channels)
    h = functools.partial(draw, tokens, n, dtype=jnp.float32)
    makers: dict[str, list[Function]] = {
        "mhc.pre_op": [x, h, h, lambda: h(n)],
        "mhc.post_op": [y, x, h, lambda: h(n)],
        "mhc.stream_aggregate": [x, h],
        "mhc.stream_distribute": [y, h],
        "mhc.stream_mix": [x, lambda: h(n)],
    }
    return [make() for make in makers[row.op]]


def _bind(op: str, implementation: str) -> Function:
    function = getattr(mhc if op.startswith("mhc.") else jax_rwkv, op.removeprefix("mhc."))
    return functools.partial(function, implementation=implementation)


def _with_backward(forward: Function) -> Function:
    def run(inputs: Sequence[Array], cotangents: Any) -> Any:
        outputs, pull_back = jax.vjp(forward, *inputs)
        return outputs, pull_back(cotangents)

    return run


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _time(function: Function, copies: Sequence[Sequence[Any]]) -> tuple[float, Any]:
    """The time of one call, and the first call's results."""
    chain = jax.jit(lambda copies: [function(*arguments) for arguments in copies])
    program = chain.lower(copies).compile()
    return milliseconds(lambda: program(copies)) / len(copies), program(copies)[0]


def _error(definition: Function, arguments: Any, results: Any, rows: int) -> float:
    """The worst error of any result, on the last of its `rows`, against float64."""

    def last_rows(x: Any) -> Any:
        if isinstance(x, jax_rwkv.QuantizedMatrix):
            return jax.device_get(x)
        return np.asarray(x[-rows:]).astype(np.float64)

    arguments, results = jax.tree.map(
        last_rows, (arguments, results), is_leaf=lambda x: isinstance(x, jax_rwkv.QuantizedMatrix)
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(definition)(*arguments))
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))


def measure(row: StatelessRow, bandwidth: float) -> Result:
    first = _inputs(row, 0)
    outputs = jax.eval_shape(_bind(row.op, "xla"), *first)
    moved = [_bytes((first, outputs))]
    chain = int(np.clip(CHAIN_BYTES // moved[0], 1, 2 if row.is_tiny else MAX_CHAIN))
    copies = [first, *(_inputs(row, copy) for copy in range(1, chain))]
    passes: list[tuple[Function, Any]] = [(lambda function: function, copies)]
    if row.op != "mm8":
        cotangents = [
            jax.tree.map(lambda y, i=i: _lay_out(_pattern(), -1 - i, y.shape, y.dtype), outputs)
            for i in range(chain)
        ]
        passes.append((_with_backward, list(zip(copies, cotangents, strict=True))))
        # The backward pass reads the cotangents and, but for rope, the inputs; it writes gradients.
        moved.append(2 * moved[0] + (0 if row.op == "rope" else _bytes(first)))

    result: Result = {"ms": [], "error": [], "floor_ms": [1e3 * size / bandwidth for size in moved]}
    peers: dict[str, Result] = {"XLA": {"ms": []}}
    for wrap, arguments in passes:
        time, results = _time(wrap(_bind(row.op, "cuda")), arguments)
        definition = wrap(_bind(row.op, "reference"))
        result["ms"].append(time)
        result["error"].append(
            _error(definition, arguments[0], results, 1 if row.op == "rope" else 16)
        )
        peers["XLA"]["ms"].append(_time(wrap(_bind(row.op, "xla")), arguments)[0])
    if row.op == "mm8":
        dense = [(x, jax_rwkv.dequantize(q, x.dtype)) for x, q in copies]
        peers["XLA on bfloat16 weights"] = {"ms": [_time(jnp.matmul, dense)[0]]}
    wrap, arguments = passes[-1]
    single: Any = jax.jit(wrap(_bind(row.op, "cuda"))).lower(*arguments[0]).compile()
    return result | {"extra_bytes": single.memory_analysis().temp_size_in_bytes, "peers": peers}
