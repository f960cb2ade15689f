"""Argument checks shared by the ops. Every error names the op, the argument and the way out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv._binding import detach_if_empty

FLOATS = ("bfloat16", "float16", "float32", "float64")


def state_dtype(activations: DTypeLike) -> np.dtype[Any]:
    """The dtype of the state, and of the arithmetic, that goes with these activations."""
    return np.dtype(np.float64 if np.dtype(activations) == np.float64 else np.float32)


def as_array(op: str, name: str, x: object) -> Array:
    """Converts `x`, refusing the float64 to float32 cast that JAX would make on its own."""
    _check_is_array(op, name, x)
    if isinstance(x, np.ndarray) and x.dtype == np.float64 and not jax.enable_x64.value:
        raise TypeError(
            f"{op}: {name} is float64, which JAX would round to float32. "
            f"Pass {name}.astype(np.float32), or enable jax_enable_x64."
        )
    return detach_if_empty(jnp.asarray(x))


def activations(op: str, axes: str, named: Mapping[str, ArrayLike]) -> list[Array]:
    """Checks arrays that share the first one's floating dtype and its shape, such as "B, T, C"."""
    arrays = {name: as_array(op, name, x) for name, x in named.items()}
    lead, first = next(iter(arrays.items()))
    if first.ndim != len(axes.split(",")):
        raise ValueError(f"{op}: {lead} must be [{axes}]; got shape {first.shape}.")
    float_dtype(op, lead, first.dtype)
    for name, x in arrays.items():
        check_shape(op, name, x, axes, first.shape, lead)
        if x.dtype != first.dtype:
            raise TypeError(
                f"{op}: {name} must be {first.dtype} to match {lead}; got {x.dtype}. "
                f"Cast {', '.join(arrays)} to one dtype."
            )
    return list(arrays.values())


def tokens(op: str, name: str, x: ArrayLike, axes: str) -> Array:
    """Checks a floating array with any leading axes in front of `axes`, such as "n, C"."""
    x = as_array(op, name, x)
    if x.ndim < len(axes.split(",")):
        raise ValueError(f"{op}: {name} must be [..., {axes}]; got shape {x.shape}.")
    float_dtype(op, name, x.dtype)
    return x


def float_dtype(op: str, name: str, dtype: DTypeLike) -> np.dtype[Any]:
    """Checks the dtype of an argument, or one that is asked for."""
    dtype = np.dtype(dtype)
    if dtype.name not in FLOATS:
        raise TypeError(f"{op}: {name} must be one of {', '.join(FLOATS)}; got {dtype}.")
    if dtype == np.float64 and not jax.enable_x64.value:
        raise TypeError(f"{op}: {name} is float64, which needs jax_enable_x64.")
    return dtype


def coefficient(
    op: str, name: str, x: ArrayLike, axes: str, shape: tuple[int, ...], lead: str, dtype: DTypeLike
) -> Array:
    """Checks an input that may be float32 beside activations of another `dtype`."""
    x = as_array(op, name, x)
    check_shape(op, name, x, axes, shape, lead)
    allowed = dict.fromkeys([np.dtype(dtype).name, "float32"])
    if x.dtype.name not in allowed:
        raise TypeError(
            f"{op}: {name} must be {' or '.join(allowed)} when {lead} is {np.dtype(dtype)}; "
            f"got {x.dtype}."
        )
    return x


def state(
    op: str,
    x: ArrayLike,
    axes: str,
    shape: tuple[int, ...],
    lead: str,
    dtype: DTypeLike,
    *,
    pooled: bool = False,
) -> Array:
    """Checks a state of `shape` or with a batch of 1; a pool has any number of rows."""
    x = as_array(op, "state", x)
    if pooled and x.shape[1:] != shape[1:]:
        rest = ", ".join(map(str, shape[1:]))
        raise ValueError(
            f"{op}: with slots, state must be a pool [P, {axes}] = (P, {rest}) to match {lead}; "
            f"got {x.shape}."
        )
    if not pooled and x.shape != (1, *shape[1:]):
        check_shape(op, "state", x, f"B, {axes}", shape, lead)
    if x.dtype != (expected := state_dtype(dtype)):
        raise TypeError(
            f"{op}: state must be {expected} when {lead} is {np.dtype(dtype)}; got {x.dtype}. "
            f"Pass state.astype(jnp.{expected})."
        )
    return x


def flags(
    op: str, name: str, x: ArrayLike | None, axes: str, shape: tuple[int, ...], lead: str
) -> Array | None:
    """Checks an optional boolean argument."""
    if x is None:
        return None
    if (dtype := _check_is_array(op, name, x)) != np.bool_:
        raise TypeError(f"{op}: {name} must be bool; got {dtype}. Pass {name} != 0.")
    x = detach_if_empty(jnp.asarray(x))
    check_shape(op, name, x, axes, shape, lead)
    return x


def slots(op: str, x: ArrayLike, batch: int, pool_size: int, lead: str) -> Array:
    """Checks the rows' places in a pool, and returns them as int32."""
    dtype = _check_is_array(op, "slots", x)
    if isinstance(x, np.ndarray) and np.issubdtype(dtype, np.integer):
        # The values are at hand, so NumPy's int64 narrows without loss and repeats show.
        active = (x >= 0) & (x < pool_size)
        if len(np.unique(x[active])) != active.sum():
            raise ValueError(f"{op}: slots must be distinct; got {x}. Mark idle rows with -1.")
        x = np.where(active, x.astype(np.int32), -1)
    elif dtype != np.int32:
        raise TypeError(f"{op}: slots must be int32; got {dtype}. Pass slots.astype(jnp.int32).")
    x = detach_if_empty(jnp.asarray(x))
    check_shape(op, "slots", x, "B", (batch,), lead)
    return x


def count(op: str, name: str, x: object) -> int:
    """Checks a static integer of at least 1."""
    if isinstance(x, bool) or not isinstance(x, int | np.integer):
        raise TypeError(f"{op}: {name} must be a Python int; got {type(x).__name__}.")
    if x < 1:
        raise ValueError(f"{op}: {name} must be at least 1; got {x}.")
    return int(x)


def number(op: str, name: str, x: object, *, may_be_zero: bool) -> float:
    """Checks a static, finite number that is not negative."""
    if isinstance(x, bool) or not isinstance(x, int | float | np.integer | np.floating):
        raise TypeError(f"{op}: {name} must be a Python number; got {type(x).__name__}.")
    if not 0 <= x < np.inf or (x == 0 and not may_be_zero):
        bound = "at least 0" if may_be_zero else "above 0"
        raise ValueError(f"{op}: {name} must be finite and {bound}; got {x}.")
    return float(x)


def check_shape(op: str, name: str, x: Array, axes: str, shape: tuple[int, ...], lead: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{op}: {name} must be [{axes}] = {shape} to match {lead}; got {x.shape}.")


def _check_is_array(op: str, name: str, x: Any) -> np.dtype[Any]:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(f"{op}: {name} must be a JAX or NumPy array; got {type(x).__name__}.")
    dtype: np.dtype[Any] = x.dtype
    return dtype
