"""Checks of what a layer or a model is called with. `owner` names it in messages."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding


def as_array(owner: str, name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    try:
        # NumPy first: JAX would wrap 64-bit ids into 32 bits before they are checked.
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{owner}: the rows of {name} must have one length. Pad them, and pass a mask."
        ) from error


def row_sharding(rows: jax.Array) -> NamedSharding | None:
    """On an explicit mesh, the sharding that splits an array's first axis as that of `rows` is."""
    sharding = jax.typeof(rows).sharding
    return sharding.update(spec=sharding.spec[:1]) if sharding.mesh.explicit_axes else None


def broadcast_rows(array: Any, rows: jax.Array) -> jax.Array:
    array, sharding = jnp.broadcast_to(array, (len(rows), *array.shape[1:])), row_sharding(rows)
    placed: jax.Array = array if sharding is None else jax.sharding.reshard(array, sharding)
    return placed


def check_flags(owner: str, name: str, flags: Any, shape: tuple[int, ...]) -> Any:
    if flags is None:
        return None
    flags = as_array(owner, name, flags)
    if flags.dtype != np.bool_:
        raise TypeError(
            f"{owner}: {name} must be bool; got {flags.dtype}. Use {name}.astype(bool)."
        )
    if flags.shape != shape:
        raise ValueError(
            f"{owner}: {name} must be [B, T] = {shape} to match the input; got {flags.shape}."
        )
    return flags


def check_state(owner: str, name: str, state: Any, like: Any, rows: jax.Array | int) -> Any:
    """Gives `state` a row for each of `rows`. `like` is a right state, with batch 1.

    If `rows` is a number, `state` is a pool that must have that many already.
    """
    if isinstance(like, tuple):
        kind: Any = type(like)
        if not isinstance(state, kind):
            raise TypeError(
                f"{owner}: {name} must be a {kind.__name__}; got {type(state).__name__}."
            )
        return kind._make(
            check_state(owner, f"{name}.{field}", given, wanted, rows)
            for field, given, wanted in zip(kind._fields, state, like, strict=True)
        )
    array = as_array(owner, name, state)
    if array.dtype != jnp.float32:
        raise TypeError(f"{owner}: {name} must be float32; got {array.dtype}.")
    if isinstance(rows, int):
        if array.shape != (shape := (rows, *like.shape[1:])):
            raise ValueError(f"{owner}: with slots, {name} must be {shape}; got {array.shape}.")
        return jnp.asarray(array)
    shape = (len(rows), *like.shape[1:])
    if array.shape not in (shape, like.shape):
        raise ValueError(f"{owner}: {name} must be {shape}, or have batch 1; got {array.shape}.")
    return broadcast_rows(array, rows)
