"""Checks of what a model is called with."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv.nn import BlockState, Flags, arguments


def _is_known(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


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


def check_tokens(tokens: Any, mask: Any, reset: Any, vocab_size: int) -> tuple[jax.Array, Flags]:
    tokens = arguments.as_array("RWKV", "tokens", tokens)
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"RWKV: tokens must be integer ids; got {tokens.dtype}.")
    if tokens.ndim != 2:
        hint = " For one sequence, pass tokens[None]." if tokens.ndim == 1 else ""
        raise ValueError(f"RWKV: tokens must be [B, T]; got {tokens.shape}.{hint}")
    mask = arguments.check_flags("RWKV", "mask", mask, tokens.shape)
    reset = arguments.check_flags("RWKV", "reset", reset, tokens.shape)
    if _is_known(tokens) and _is_known(mask):
        _check_ids(np.asarray(tokens), None if mask is None else np.asarray(mask), vocab_size)
    ids = jnp.asarray(tokens)
    return ids, Flags.for_rows(mask, reset, ids)


def check_state(
    state: Any, like: Sequence[BlockState], rows: jax.Array | None
) -> tuple[BlockState, ...]:
    """Gives `state` a row for each of `rows`; with None it is a pool. `like` has batch 1."""
    if not isinstance(state, Sequence) or not all(isinstance(s, BlockState) for s in state):
        raise TypeError(
            "RWKV: state must be None or a tuple of BlockState, as a call or empty_state returns "
            f"it; got {type(state).__name__}."
        )
    if len(state) != len(like):
        raise ValueError(
            f"RWKV: state must hold {len(like)} blocks to match the model; got {len(state)}."
        )
    size = len(state[0].time_shift) if rows is None else rows
    return tuple(
        arguments.check_state("RWKV", f"state[{layer}]", given, like[layer], size)
        for layer, given in enumerate(state)
    )
