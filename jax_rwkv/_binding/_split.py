"""Runs a kernel on each device's part of operands that share no batch axes.

`custom_call` alone splits a call whose arrays all lead with the same batch axes. A weight matrix
beside tokens, or a pool beside its slots, needs more. An explicit sharding is known while tracing,
and takes `shard_map`. An automatic one is known only to XLA, which has to call back into Python.
Such a program cannot be exported, so there, as under a partial `shard_map`, XLA gathers instead.

Like `custom_call`, this has no derivative or vmap rule: it belongs in the functions of a `Kernel`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_rwkv._binding._internals import Lowering, new_primitive, set_lowering

Function = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Axes:
    """A letter for each axis of each array, such as "BHN"."""

    operands: tuple[str, ...]
    results: tuple[str, ...]
    free: str  # Those that may be split. The parts' results are summed over one that they lack.

    @property
    def summed(self) -> list[str]:
        return [axis for axis in self.free if axis not in "".join(self.results)]


def split_call(
    function: Function, operands: Sequence[Array], axes: Axes, unsplit: Function | None = None
) -> list[Array]:
    """`function(*operands)`. If an axis is summed, it must take the results' `dtype` by keyword.

    `unsplit` is pure JAX to run in its place where XLA would otherwise gather.
    """
    specs = [jax.typeof(x).sharding.spec for x in operands]
    if explicit := set(jax.tree.leaves([tuple(spec) for spec in specs])):
        results = jax.make_jaxpr(function)(*operands).out_avals
        function = jax.shard_map(
            function,
            mesh=results[0].sharding.mesh,
            in_specs=tuple(specs),
            out_specs=[aval.sharding.spec for aval in results],
            axis_names=explicit,
            check_vma=False,
        )
        return list(function(*operands))
    return list(_split_p.bind(*operands, function=function, axes=axes, unsplit=unsplit))


def _lower(lowering: Lowering, *, function: Function, axes: Axes, unsplit: Function | None) -> Any:
    if (mesh := _mesh_to_split_over(lowering)) is None:
        return lowering.inline(unsplit if unsplit and lowering.device_count != 1 else function)
    partition = partial(_partition, function, axes)
    return lowering.inline_partitioned(function, mesh, partition, **_sharding_rule(axes))


def _mesh_to_split_over(lowering: Lowering) -> AbstractMesh | None:
    """The program's mesh, with its axes cut into primes since XLA may use a part of one."""
    count = lowering.device_count or 1
    if count == 1 or not lowering.may_call_python:
        return None
    meshes = [x.sharding.mesh for x in lowering.operand_types if x.sharding.mesh.size == count]
    if meshes and not meshes[0].auto_axes:
        return None
    primes = [p for size in (meshes[0].axis_sizes if meshes else [count]) for p in _primes(size)]
    if not meshes and len(set(primes)) > 1:  # Their order is unknown.
        return None
    return AbstractMesh(tuple(primes), tuple(f"part{i}" for i in range(len(primes))))


def _primes(number: int) -> list[int]:
    if number == 1:
        return []
    least = next(factor for factor in range(2, number + 1) if number % factor == 0)
    return [least, *_primes(number // least)]


def _sharding_rule(axes: Axes) -> dict[str, Any]:
    whole: list[str] = []

    def factor(axis: str) -> str:
        if axis in axes.free:
            return axis
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    sides = (axes.operands, axes.results)
    rule = " -> ".join(", ".join(" ".join(map(factor, each)) for each in side) for side in sides)
    return {
        "sharding_rule": rule,
        "need_replication_factors": tuple(whole),
        "reduction_factors": tuple(axes.summed),
    }


def _partition(
    function: Function, axes: Axes, mesh: Any, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    """Where the operands' shardings disagree, the larger operand stays where it is."""
    chosen: dict[str, tuple[str, ...]] = {}
    named = sorted(zip(axes.operands, operands, strict=True), key=lambda pair: -pair[1].size)
    for letters, x in named:
        for axis, size, entry in zip(letters, x.shape, x.sharding.spec, strict=True):
            names = tuple(jax.tree.leaves(entry))
            unused = set(names).isdisjoint(jax.tree.leaves(chosen))
            even = size % math.prod(mesh.shape[name] for name in names) == 0
            if names and axis in axes.free and unused and even:
                chosen.setdefault(axis, names)
    summed_over = tuple(name for axis in axes.summed for name in chosen.get(axis, ()))

    def local(*parts: Array) -> list[Array]:
        if not summed_over:
            return list(function(*parts))
        sums = lax.psum(function(*parts, dtype=jnp.float32), summed_over)
        return [x.astype(result.dtype) for x, result in zip(sums, results, strict=True)]

    def sharding(letters: str) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*map(chosen.get, letters)))

    return mesh, local, list(map(sharding, axes.results)), tuple(map(sharding, axes.operands))


_split_p = new_primitive(
    "split_call", lambda *avals, function, **_: jax.make_jaxpr(function)(*avals).out_avals
)
set_lowering(_split_p, _lower)
