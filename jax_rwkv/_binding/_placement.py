"""Keeps an op's arrays on one sharding, in explicit mode and under `shard_map`.

Axes are named by a string with a letter each, such as "BTHN". A string shorter than the rank names
the trailing axes; the others are batch axes. Those, B and H are independent, so only they are
ever sharded.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_rwkv._binding._internals import retyped, varying_axes, zeros_of


class Placement:
    """Where a call's rows and heads live, read from the type of one array with these `axes`."""

    def __init__(self, aval: Any, axes: str) -> None:
        self._aval = aval
        self._rank = aval.ndim - len(axes)
        spec = tuple(aval.sharding.spec)
        self._batch_spec = spec[: self._rank]
        self._mesh_axes = dict(zip(axes, spec[self._rank :], strict=True))

    def aval(self, axes: str, shape: Sequence[int], dtype: DTypeLike) -> Any:
        """The type of an array whose trailing `axes` have this `shape`."""
        shape = (*self._aval.shape[: self._rank], *shape)
        return retyped(self._aval, shape, np.dtype(dtype), self._sharding(axes))

    def zeros(self, axes: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        return zeros_of(self.aval(axes, shape, dtype))

    def put(self, x: Array, axes: str) -> Array:
        if self._aval.sharding.mesh.explicit_axes:
            x = jax.sharding.reshard(x, self._sharding(axes))
        return _vary(x, varying_axes(self._aval))

    def put_optional(self, x: Array | None, axes: str) -> Array | None:
        return None if x is None else self.put(x, axes)

    def broadcast(self, x: Array, axes: str, shape: tuple[int, ...]) -> Array:
        """Broadcasting here, outside any kernel, leaves the sum of the gradient to JAX."""
        if x.shape != shape:
            kept = (a if m == n else "_" for a, m, n in zip(axes, x.shape, shape, strict=True))
            sharding = self._sharding(axes) if self._aval.sharding.mesh.explicit_axes else None
            x = jnp.broadcast_to(self.put(x, "".join(kept)), shape, out_sharding=sharding)
        return self.put(x, axes)

    def spread(self, x: Array, axes: str) -> Array:
        """Broadcasts whatever `x` has in front of `axes` over the batch axes."""
        shape = (*self._aval.shape[: self._rank], *x.shape[x.ndim - len(axes) :])
        if not self._aval.sharding.mesh.explicit_axes:
            return self.put(jnp.broadcast_to(x, shape), axes)
        x, sharding = lax.expand_dims(x, range(len(shape) - x.ndim)), self._sharding(axes)
        kept = (
            a if m == n else None for a, m, n in zip(sharding.spec, x.shape, shape, strict=True)
        )
        x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*kept)))
        return self.put(jnp.broadcast_to(x, shape, out_sharding=sharding), axes)

    def _sharding(self, axes: str) -> Any:
        spec = (self._mesh_axes.get(axis) for axis in axes)
        return self._aval.sharding.update(spec=PartitionSpec(*self._batch_spec, *spec))


def common_placement(
    op: str, axes: str, operands: Sequence[Array | None], heads: str = "H"
) -> Placement:
    """The first operand's sharding, varying over each manual axis that any operand varies over."""
    arrays = [x for x in operands if x is not None]
    varying = frozenset().union(*(varying_axes(jax.typeof(x)) for x in arrays))
    aval = jax.typeof(_vary(arrays[0], varying))
    spec = aval.sharding.spec
    named = zip(axes, tuple(spec)[aval.ndim - len(axes) :], strict=True)
    if any(mesh_axis and axis not in ("B", heads) for axis, mesh_axis in named):
        shown, free = (
            (axes, f"B and {heads}") if "B" in axes else (["...", *axes], "the leading ones")
        )
        raise ValueError(
            f"{op}: of the axes [{', '.join(shown)}], only {free} may be sharded; got {spec}. "
            "Replicate the others with jax.sharding.reshard."
        )
    return Placement(aval, axes)


def detach_if_empty(x: Array) -> Array:
    """XLA in jax 0.11.2 crashes on a `shard_map` that uses an empty operand beside another."""
    return zeros_of(jax.typeof(x)) if x.size == 0 and isinstance(x, jax.core.Tracer) else x


def _vary(x: Array, mesh_axes: frozenset[str]) -> Array:
    missing = mesh_axes - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
