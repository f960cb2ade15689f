"""A model as generation holds it, and the checks of what callers hand in for it."""

import collections
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv import Implementation
from jax_rwkv._binding import dispatch
from jax_rwkv.models import Network, check_network, implementation_of
from jax_rwkv.nn import arguments
from jax_rwkv.ops import copies

SMALL_BYTES = 2**16  # Copying such an array on the device costs less than passing it to a program.
STACKED_AT_ONCE = 48


class Structure:
    """A model without its arrays, for a static argument.

    It compares by identity. `jit` would compare a tree structure node by node, at every call.

    Attributes:
      implementation: for the kernels around the model.
    """

    def __init__(
        self, tree: Any, groups: tuple[tuple[int, ...], ...], implementation: Implementation | None
    ) -> None:
        self._tree, self._groups, self.implementation = tree, groups, implementation

    def model(self, arrays: list[Any]) -> Any:
        leaves: dict[int, Any] = {}
        for group, x in zip(self._groups, arrays, strict=True):
            rows = copies.unstack(x, implementation=self.implementation) if group[1:] else [x]
            leaves.update(zip(group, rows, strict=True))
        return self._tree.unflatten(leaves[i] for i in range(len(leaves)))


_structure_of = functools.lru_cache(maxsize=64)(Structure)
_stack_some = jax.jit(jnp.stack)


def _stack(arrays: list[Any]) -> jax.Array:
    """In parts, since one program for hundreds of arrays takes seconds to compile."""
    starts = range(0, len(arrays), STACKED_AT_ONCE)
    return jnp.concatenate([_stack_some(arrays[at : at + STACKED_AT_ONCE]) for at in starts])


def flatten(model: Network) -> tuple[Structure, list[Any]]:
    """Programs take a model in this form: flattening it for each token is too slow.

    Each argument costs the host about a microsecond a call, and most of a model's arrays are small.
    So where one launch can take them apart again, those of a kind travel as a stack.
    """
    leaves, tree = jax.tree.flatten(model)
    implementation = implementation_of(model)
    if not _is_for_kernels(leaves, implementation):
        implementation = "xla"
    kinds = collections.defaultdict(list)
    for index, x in enumerate(leaves):
        is_stacked = implementation != "xla" and _is_small(x)
        kinds[(x.shape, x.dtype) if is_stacked else index].append(index)
    groups = tuple(map(tuple, kinds.values()))
    arrays = [_stack([leaves[i] for i in g]) if g[1:] else leaves[g[0]] for g in groups]
    return _structure_of(tree, groups, implementation), arrays


def _is_for_kernels(leaves: list[Any], implementation: Implementation | None) -> bool:
    """Whether the arrays are on one device, and that is a GPU or the kernels were asked for."""
    shardings = {x.sharding for x in leaves if isinstance(x, jax.Array)}
    devices: set[Any] = {device for sharding in shardings for device in sharding.device_set}
    if len(devices) != 1 or any(isinstance(s, jax.sharding.NamedSharding) for s in shardings):
        return False
    return implementation == "cuda" or (
        devices.pop().platform == "gpu" and dispatch.default_implementation(None)[0] == "cuda"
    )


def _is_small(x: Any) -> bool:
    is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return is_float and x.nbytes <= SMALL_BYTES and copies.has_whole_words(x.shape, x.dtype)


def vocab_size_of(owner: str, model: Network) -> int:
    check_network(owner, model)
    return int(model.head.out_features)


def checked_count(owner: str, name: str, count: int, most: int | None = None) -> int:
    if operator.index(count) < 0 or (most is not None and count > most):
        wanted = "0 or more" if most is None else f"in 0..{most}"
        raise ValueError(f"{owner}: {name} must be {wanted}; got {count}.")
    return int(count)


def checked_seed(owner: str, name: str, seed: int) -> int:
    if not 0 <= operator.index(seed) < 2**32:
        raise ValueError(f"{owner}: {name} must be in 0..2^32-1; got {seed}.")
    return int(seed)


def checked_ids(name: str, ids: Any, vocab_size: int, hint: str, may_be_empty: bool) -> np.ndarray:
    """A copy of one text's `ids`, as int32. `hint` says how to pass a string."""
    row = np.asarray(list(ids) if isinstance(ids, bytes) else ids)
    if row.ndim != 1 or (row.size and not np.issubdtype(row.dtype, np.integer)):
        raise TypeError(f"{name} must be a list of token ids; got {ids!r:.40}. {hint}")
    if (outside := row[(row < 0) | (row >= vocab_size)]).size:
        raise ValueError(f"{name} must be in 0..{vocab_size - 1}; got {outside[0]}.")
    if not row.size and not may_be_empty:
        raise ValueError(f"{name} is empty. To start a new document, pass [0].")
    return row.astype(np.int32)


def as_state(state: Any, like: Any) -> Any:
    """A list of blocks' states does for a tuple of them."""
    return tuple(state) if isinstance(state, list) and type(like) is tuple else state


def checked_state(owner: str, state: Any, like: Any, rows: int) -> Any:
    """`state` in the containers of `like`, with a batch of `rows` or 1. `like` has batch 1."""
    state = as_state(state, like)
    tree: Any
    given, tree = jax.tree.flatten_with_path(state)
    if tree != jax.tree.structure(like):
        raise (ValueError if type(state) is type(like) else TypeError)(
            f"{owner}: state must be built as the model's initial_state is, with "
            f"{len(jax.tree.leaves(like))} arrays; got a {type(state).__name__} with {len(given)}."
        )
    for (path, x), wanted in zip(given, jax.tree.leaves(like), strict=True):
        name, x = (
            f"{owner}: state{jax.tree_util.keystr(path)}",
            arguments.as_array(owner, "state", x),
        )
        if x.dtype != wanted.dtype:
            raise TypeError(f"{name} must be {wanted.dtype}; got {x.dtype}.")
        if x.shape not in (shape := (rows, *wanted.shape[1:]), wanted.shape):
            or_one = "" if rows == 1 else ", or have batch 1"
            raise ValueError(f"{name} must be {shape}{or_one}; got {x.shape}.")
    return state


def with_batch(state: Any, rows: int) -> Any:
    """New arrays, which may be donated."""
    return jax.tree.map(lambda x: jnp.array(jnp.broadcast_to(x, (rows, *x.shape[1:]))), state)


def padded(
    texts: list[np.ndarray], rows: int, size: int, padding: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The first `size` tokens of each text as [rows, size], and how many those are."""
    tokens, lengths = np.full((rows, size), padding, np.int32), np.zeros(rows, np.int32)
    for row, text in enumerate(texts):
        lengths[row] = min(len(text), size)
        tokens[row, : lengths[row]] = text[:size]
    return tokens, lengths


def logits_of(model: Network, x: jax.Array) -> jax.Array:
    """In float32. On an explicit mesh they are gathered, since a draw indexes them."""
    logits: jax.Array = model.head(x).astype(jnp.float32)
    rows = arguments.row_sharding(logits)
    return logits if rows is None else jax.sharding.reshard(logits, rows)


def not_finite(what: str, model_is_float16: bool) -> str:
    advice = " The model computes in float16 and may have overflowed: use bfloat16."
    return f"the logits of {what} are not finite." + (advice if model_is_float16 else "")


def is_float16(model: Network) -> bool:
    return bool(getattr(model.head, "dtype", None) == jnp.float16)
