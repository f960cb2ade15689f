"""The two products that have the activation, or its slope, on their way out."""

import math
import string
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_rwkv._binding import Axes, Kernel, LinearKernel, custom_call, split_call
from jax_rwkv.ops.squared_relu.reference import squared_relu, times_slope

Definition = Callable[..., list[Array]]


def takes(matrix: Array) -> bool:
    return all(size % 8 == 0 for size in matrix.shape)


def _squares(x: Array, key: Array) -> list[Array]:
    return [squared_relu(x @ key)]


def _through_slope(x: Array, value: Array, squares: Array, *, transposed: bool) -> list[Array]:
    if transposed:
        return [times_slope(squares, x @ value.T)]
    return [times_slope(squares, x) @ value]


def _multiply(definition: Definition, x: Array, matrix: Array, *squares: Array) -> list[Array]:
    if not takes(matrix):  # A device's part of it.
        return definition(x, matrix, *squares)
    rows, outputs = math.prod(x.shape[:-1]), matrix.shape[0 if squares else 1]
    flat = squares[0].reshape(rows, outputs) if squares else jnp.zeros((0, 0), x.dtype)
    (y,) = custom_call(
        "jax_rwkv_squared_relu",
        [("MI", x.reshape(rows, -1)), ("XY", matrix), ("MO", flat)],
        [("MO", (rows, outputs), x.dtype)],
    )
    return [y.reshape(*x.shape[:-1], outputs)]


def _multiply_in_parts(definition: Definition, x: Array, *others: Array) -> list[Array]:
    rows = string.ascii_lowercase[: x.ndim - 1]
    letters = ("IO",) if len(others) == 1 else ("OI", f"{rows}O")
    axes = Axes((f"{rows}I", *letters), (f"{rows}O",), free=f"{rows}O")
    return split_call(partial(_multiply, definition), [x, *others], axes, definition)


def _pull_back_through_slope(*operands: Array, transposed: bool) -> list[Array]:
    definition = partial(_through_slope, transposed=transposed)
    return _multiply_in_parts(definition, *operands) if transposed else definition(*operands)


squares = Kernel(
    "squared_relu", fallback=_squares, infer=partial(_multiply_in_parts, _squares), shared=[1]
)
through_slope = LinearKernel(
    "squared_relu_slope", fallback=_through_slope, infer=_pull_back_through_slope, shared=[1]
)
