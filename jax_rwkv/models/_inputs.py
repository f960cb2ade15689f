"""Checks of what a model is called with."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_rwkv.models.config import Config
from jax_rwkv.nn.sequence import BlockState


def _as_array(value: Any, name: str) -> Any:
    if isinstance(value, jax.Array):
        return value
    try:
        # NumPy first: JAX would wrap 64-bit ids into 32 bits before they are checked.
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"RWKV: the rows of {name} must have one length. Pad them, and pass a mask."
        ) from error


def _is_known(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def row_sharding(tokens: jax.Array) -> NamedSharding | None:
    """On an explicit mesh, the sharding that splits an array's rows as those of `tokens` are."""
    sharding = jax.typeof(tokens).sharding
    return sharding.update(spec=sharding.spec[:1]) if sharding.mesh.explicit_axes else None


def _broadcast_rows(array: Any, shape: tuple[int, ...], tokens: jax.Array) -> jax.Array:
    array, sharding = jnp.broadcast_to(array, shape), row_sharding(tokens)
    placed: jax.Array = array if sharding is None else jax.sharding.reshard(array, sharding)
    return placed


def _check_flags(flags: Any, name: str, shape: tuple[int, ...]) -> Any:
    if flags is None:
        return None
    flags = _as_array(flags, name)
    if flags.dtype != np.bool_:
        raise TypeError(f"RWKV: {name} must be bool; got {flags.dtype}. Use {name}.astype(bool).")
    if flags.shape != shape:
        raise ValueError(
            f"RWKV: {name} must be [B, T] = {shape} to match tokens; got {flags.shape}."
        )
    return flags


def _check_ids(tokens: np.ndarray, mask: np.ndarray | None, vocab_size: int) -> None:
    outside = (tokens < 0) | (tokens >= vocab_size)
    if mask is not None:
        outside &= mask
    if outside.any():
        row, position = np.argwhere(outside)[0]
        raise ValueError(
            f"RWKV: token ids must be in 0..{vocab_size - 1}; "
            f"tokens[{row}, {position}] is {tokens[row, position]}."
        )


def check_tokens(
    tokens: Any, mask: Any, reset: Any, vocab_size: int
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    tokens = _as_array(tokens, "tokens")
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"RWKV: tokens must be integer ids; got {tokens.dtype}.")
    if tokens.ndim != 2:
        hint = " For one sequence, pass tokens[None]." if tokens.ndim == 1 else ""
        raise ValueError(f"RWKV: tokens must be [B, T]; got {tokens.shape}.{hint}")
    mask = _check_flags(mask, "mask", tokens.shape)
    reset = _check_flags(reset, "reset", tokens.shape)
    if _is_known(tokens) and _is_known(mask):
        _check_ids(np.asarray(tokens), None if mask is None else np.asarray(mask), vocab_size)
    ids = jnp.asarray(tokens)
    mask, reset = jax.tree.map(lambda flags: _broadcast_rows(flags, ids.shape, ids), (mask, reset))
    return ids, mask, reset


def state_shapes(config: Config, batch: int) -> dict[str, tuple[int, ...]]:
    return {
        "time_shift": (batch, config.width),
        "wkv": (batch, config.num_heads, config.head_size, config.head_size),
        "channel_shift": (batch, config.width),
    }


def check_state(state: Any, config: Config, tokens: jax.Array) -> tuple[BlockState, ...]:
    """Returns the state with a row for each row of `tokens`."""
    if not isinstance(state, Sequence) or not all(isinstance(s, BlockState) for s in state):
        raise TypeError(
            "RWKV: state must be None or a tuple of BlockState, as a call or empty_state returns "
            f"it; got {type(state).__name__}."
        )
    if len(state) != config.num_layers:
        raise ValueError(
            f"RWKV: state must hold {config.num_layers} blocks to match the model; "
            f"got {len(state)}."
        )

    def checked(layer: int, field: str, shape: tuple[int, ...]) -> jax.Array:
        name = f"state[{layer}].{field}"
        array = _as_array(getattr(state[layer], field), name)
        if array.dtype != jnp.float32:
            raise TypeError(f"RWKV: {name} must be float32; got {array.dtype}.")
        if array.shape not in (shape, (1, *shape[1:])):
            raise ValueError(f"RWKV: {name} must be {shape}, or have batch 1; got {array.shape}.")
        return _broadcast_rows(array, shape, tokens)

    shapes = state_shapes(config, len(tokens))
    return tuple(
        BlockState(**{field: checked(layer, field, shape) for field, shape in shapes.items()})
        for layer in range(config.num_layers)
    )
