"""Keeps an op's operands on one sharding, in explicit mode and under `shard_map`.

Recurrences are independent across rows and heads, so those axes may be sharded and no others.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike


class Placement:
    """Where the rows and heads of a call live, read from its first activation.

    `axes` is a string with a letter per axis, such as "BTHN"; only B and H carry a sharding.
    """

    def __init__(self, op: str, axes: str, operands: Sequence[Array | None]) -> None:
        types: list[Any] = [jax.typeof(x) for x in operands if x is not None]
        self._sharding = types[0].sharding
        self._explicit = bool(self._sharding.mesh.explicit_axes)
        self._mesh_axes = dict(zip(axes, self._sharding.spec, strict=True))
        if any(self._mesh_axes[axis] for axis in axes if axis not in "BH"):
            raise ValueError(
                f"{op}: of the axes [{', '.join(axes)}], only B and H may be sharded; got "
                f"{self._sharding.spec}. Use jax.sharding.reshard to replicate the others."
            )
        self._varying = frozenset().union(*(t.manual_axis_type.varying for t in types))

    def sharding(self, axes: str) -> Any:
        """The explicit sharding for an array with these axes; None outside explicit mode."""
        spec = PartitionSpec(*(self._mesh_axes.get(axis) for axis in axes))
        return self._sharding.update(spec=spec) if self._explicit else None

    def put(self, x: Array, axes: str) -> Array:
        if self._explicit:
            x = jax.sharding.reshard(x, self.sharding(axes))
        missing = self._varying - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    def put_optional(self, x: Array | None, axes: str) -> Array | None:
        return None if x is None else self.put(x, axes)

    def broadcast(self, x: Array, axes: str, shape: tuple[int, ...]) -> Array:
        """Broadcasting here, outside any kernel, leaves the sum of the gradient to JAX."""
        if x.shape != shape:
            shared = "".join(
                a if m == n else "_" for a, m, n in zip(axes, x.shape, shape, strict=True)
            )
            x = jnp.broadcast_to(self.put(x, shared), shape, out_sharding=self.sharding(axes))
        return self.put(x, axes)

    def zeros(self, axes: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.put(jnp.zeros(shape, dtype, out_sharding=self.sharding(axes)), axes)
