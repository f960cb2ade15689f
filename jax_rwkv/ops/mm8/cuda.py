"""mm8 on the CUDA kernels: which calls they take, and their scratch space."""

import math
import string
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rwkv._binding import Axes, LinearKernel, custom_call, split_call
from jax_rwkv.ops.mm8 import xla
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix, expand

# As in launch.h. With more rows, dequantising once and using XLA's product is faster.
_MAX_ROWS, _CHUNK_INPUTS = 256, 2048


def _has_many_rows(x: Array) -> bool:
    rows = math.prod(x.shape[:-1])
    return not isinstance(rows, int) or rows > _MAX_ROWS  # An export may leave the count open.


def _multiply(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    rows = math.prod(x.shape[:-1])
    inputs, outputs = q.values.shape
    parts = 2 if x.dtype == jnp.float32 else 1
    splits = _max_splits(rows, inputs, outputs)
    if splits == parts == 1 and outputs % 2 == 0:
        splits = 0
    y, *_ = custom_call(
        "jax_rwkv_mm8",
        [
            ("MI", x.reshape(rows, inputs)),
            ("IO", q.values),
            *zip("OOII", (vector.astype(jnp.float32) for vector in q[1:]), strict=True),
        ],
        [
            ("MO", (rows, outputs), out_dtype),
            ("PMX", (parts, rows, -(-inputs // 8) * 8), jnp.bfloat16),
            ("MCX", (rows, -(-inputs // _CHUNK_INPUTS), 4), jnp.float32),
            ("PSMX", (parts, splits, rows, -(-outputs // 8) * 8), jnp.float32),
        ],
    )
    return y.reshape(*x.shape[:-1], outputs)


def _max_splits(rows: int, inputs: int, outputs: int) -> int:
    """Enough stretches of the inputs to fill a large GPU, if each is worth its partial sums."""
    tiles = -(-rows // 128) * -(-outputs // 128)
    return max(1, min(288 // tiles, inputs // max(256, 4 * rows)))


def _multiply_in_parts(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike) -> Array:
    """`_multiply` on each device's rows, inputs and columns."""

    def part(x: Array, *fields: Array, dtype: DTypeLike = out_dtype) -> list[Array]:
        return [_multiply(x, QuantizedMatrix(*fields), dtype)]

    if _has_many_rows(x):  # XLA splits its own product.
        # The barrier keeps it from dequantising inside a slower one.
        return xla.multiply(x, lax.optimization_barrier(expand(q, x.dtype)), out_dtype)
    rows = string.ascii_lowercase[: x.ndim - 1]
    axes = Axes((f"{rows}I", "IO", *"OOII"), (f"{rows}O",), free=f"{rows}IO")
    return split_call(part, [x, *q], axes)[0]


def _oriented(
    multiply: Callable[[Array, QuantizedMatrix, DTypeLike], Array],
    x: Array,
    *fields: Array,
    dtypes: tuple[DTypeLike, DTypeLike],
    transposed: bool,
) -> list[Array]:
    """Multiplies by the matrix, or a cotangent by its transpose. `dtypes` are x's and y's."""
    q = QuantizedMatrix(*fields)
    if _has_many_rows(x):
        x, q = xla.together(x, q)
    dtype, out_dtype = dtypes
    if not transposed:
        return [multiply(x, q, out_dtype)]
    if out_dtype != dtype:  # Work at the precision of x; float16 might not hold the cotangent.
        x = x.astype(jnp.float32 if dtype == jnp.float32 else jnp.bfloat16)
    return [multiply(x, QuantizedMatrix(q.values.T, q.my, q.ry, q.mx, q.rx), dtype)]


# Takes x and the matrix's fields.
product = LinearKernel(
    "mm8",
    fallback=partial(_oriented, xla.product),
    infer=partial(_oriented, _multiply_in_parts),
    shared=range(1, 6),
)
