"""Where a run's arrays live. XLA's partitioner derives all communication from that."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rwkv.data import PADDING

AXIS = "data"


class OneDevice:
    """Leaves every array where JAX puts it."""

    def shardings(self, tree: Any) -> Any:
        return None

    def place(self, tree: Any, *, whole: bool = False) -> Any:
        return tree

    def for_use(self, parameters: Any) -> Any:
        return parameters

    def place_rows(self, tokens: ArrayLike) -> ArrayLike:
        return tokens

    def gather(self, tree: Any) -> Any:
        return tree


class DataParallel(OneDevice):
    """Splits each batch's rows over `devices`, which may belong to several processes.

    Every process must make the same calls, with the same values.
    """

    def __init__(self, devices: Sequence[Any], *, shard_parameters: bool = False) -> None:
        self._mesh = Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))
        self._replicated = NamedSharding(self._mesh, PartitionSpec())
        self._shard_parameters = shard_parameters

    def shardings(self, tree: Any) -> Any:
        """For parameters, or for the optimiser's moments, which have their shapes."""
        return jax.tree.map(lambda x: NamedSharding(self._mesh, self._spec(x.shape)), tree)

    def place(self, tree: Any, *, whole: bool = False) -> Any:
        if whole:
            return jax.tree.map(lambda x: _from_local(x, self._replicated), tree)
        return jax.tree.map(_from_local, tree, self.shardings(tree))

    def for_use(self, parameters: Any) -> Any:
        """Within a step. Left to itself, XLA would move activations to the shards, logits too."""
        return jax.lax.with_sharding_constraint(parameters, self._replicated)

    def place_rows(self, tokens: ArrayLike) -> ArrayLike:
        """Rows of padding, which the loss ignores, make any batch divide evenly."""
        rows = np.asarray(tokens)
        rows = np.pad(rows, [(0, -len(rows) % self._mesh.size), (0, 0)], constant_values=PADDING)
        return _from_local(rows, NamedSharding(self._mesh, PartitionSpec(AXIS)))

    def gather(self, tree: Any) -> Any:
        """Whole arrays, on this process's first device."""
        replicate = jax.jit(lambda x: x, out_shardings=self._replicated)
        return jax.tree.map(
            lambda x: (x if x.is_fully_replicated else replicate(x)).addressable_data(0), tree
        )

    def _spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """A matrix is split along its first axis that divides evenly. Vectors are not worth it."""
        even = [axis for axis, size in enumerate(shape) if size % self._mesh.size == 0]
        if not self._shard_parameters or len(shape) != 2 or not even:
            return PartitionSpec()
        return PartitionSpec(*[None] * even[0], AXIS)


def _from_local(x: ArrayLike, sharding: NamedSharding) -> jax.Array:
    # Unlike device_put, this does not send the processes' copies around to compare them.
    whole = np.asarray(x)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
