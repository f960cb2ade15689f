"""Stacks the blocks' small parameters, so that the optimiser takes each kind of them at once.

Four in five of a model's arrays are small. One by one they cost a step a thousand launches, and
XLA's fusion passes take a time that grows with the square of their number.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_rwkv.ops.unstack import unstack

LARGE = 2**20  # From this many elements on, the copies cost more than the launches.


class Stacks:
    """Converts each part of a tree that is shaped like `parameters`, such as Adam's moments.

    A stack's key holds its members' path but for the block's number, so masks by name still work.
    """

    def __init__(self, parameters: Any) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(parameters)
        kinds = collections.defaultdict(list)
        for index, (path, x) in enumerate(leaves):
            parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
            name = ".".join(part for part in parts if not part.isdigit())
            kinds[name, x.shape, x.dtype, index if x.size >= LARGE else None].append(index)
        self._members = {f"{name}.{group[0]}": group for (name, *_), group in kinds.items()}

    def stack(self, tree: Any) -> Any:
        return _map_parts(self._stack, self._structure, tree)

    def unstack(self, tree: Any) -> Any:
        return _map_parts(self._unstack, jax.tree.structure(dict.fromkeys(self._members, 0)), tree)

    def _stack(self, part: Any) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves(part)

        def stacked(group: list[int]) -> Any:
            if len(group) == 1:
                return leaves[group[0]]
            # Or XLA would fuse all the members' loads into each use of the stack.
            return jax.lax.optimization_barrier(jnp.stack([leaves[index] for index in group]))

        return {key: stacked(group) for key, group in self._members.items()}

    def _unstack(self, part: dict[str, jax.Array]) -> Any:
        leaves: dict[int, jax.Array] = {}
        for key, group in self._members.items():
            rows = unstack(part[key]) if len(group) > 1 else [part[key]]
            leaves.update(zip(group, rows, strict=True))
        return jax.tree.unflatten(self._structure, [leaves[i] for i in range(len(leaves))])


def _map_parts(function: Callable[[Any], Any], structure: Any, tree: Any) -> Any:
    def is_part(node: Any) -> bool:
        return bool(jax.tree.structure(node) == structure)

    return jax.tree.map(lambda x: function(x) if is_part(x) else x, tree, is_leaf=is_part)
