"""Lays a model over a mesh of devices. XLA's partitioner derives all communication from that.

A module names the axes of its matrices in `logical_axes`, by attribute. `RULES` gives each name a
mesh axis. Vectors are small, and every device has them whole. docs/scaling.md is the manual.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_rwkv._extras import require_nn

require_nn()

from flax import nnx  # noqa: E402

__all__ = ["make_mesh", "place"]

DATA, FSDP, MODEL = MESH_AXES = ("data", "fsdp", "model")
RULES = {"embed": FSDP, "vocab": MODEL, "heads": MODEL, "hidden": MODEL}

Axes = tuple[str | None, ...]
Path = tuple[Any, ...]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def make_mesh(
    *, data: int = 1, fsdp: int = 1, model: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh whose sizes multiply to the number of `devices`, by default all that JAX has.

    Args:
      data: splits a batch's rows, and copies the model.
      fsdp: splits the rows and every matrix, which is gathered while its block runs.
      model: splits heads, hidden channels and the vocabulary, and the work on them.
    """
    devices, sizes = jax.devices() if devices is None else list(devices), (data, fsdp, model)
    if min(sizes) < 1 or math.prod(sizes) != len(devices):
        raise ValueError(
            f"The mesh data={data},fsdp={fsdp},model={model} must multiply to the number of "
            f"devices, which is {len(devices)}."
        )
    # A TPU's links depend on its place. Elsewhere `model` gets neighbours, which share a process.
    on_tpu = devices[0].platform == "tpu"
    grid = mesh_utils.create_device_mesh(sizes, devices) if on_tpu else np.reshape(devices, sizes)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def place(module: nnx.Module, mesh: Mesh, attribute: str | None = None) -> None:
    """Moves the variables of `module`, or those under one attribute, to their places on `mesh`.

    The mesh may be automatic or explicit, with any of the axes "data", "fsdp" and "model".
    Every process must make the same call, with the same values.
    """
    check_mesh(mesh)
    for _, variable, axes in _variables(module, only=attribute):
        value = variable.get_value()
        variable.set_value(put(value, NamedSharding(mesh, _spec(axes, np.shape(value), mesh))))


def shardings(module: nnx.Module, mesh: Mesh) -> dict[Path, NamedSharding]:
    """Where `place` puts each variable, by its path. `module` may be abstract."""
    check_mesh(mesh)
    return {
        path: NamedSharding(mesh, _spec(axes, np.shape(variable.get_value()), mesh))
        for path, variable, axes in _variables(module)
    }


def put(x: Any, sharding: NamedSharding) -> Any:
    """Gives each device its part of `x`, which every process has. A shape stays a shape."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    # Here device_put would send the processes' copies around, to compare them.
    return jax.make_array_from_callback(np.shape(x), sharding, lambda index: x[index])


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}.")
    if not _is_ours(mesh):
        raise ValueError(
            f"A mesh's axes must be among {', '.join(MESH_AXES)}; got {mesh.axis_names}. "
            "See jax_rwkv.sharding.make_mesh."
        )


def row_axes(mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    return tuple(axis for axis in (DATA, FSDP) if axis in mesh.axis_names)


def _is_ours(mesh: Mesh | AbstractMesh) -> bool:
    return not mesh.empty and set(mesh.axis_names) <= set(MESH_AXES)


def _variables(
    module: nnx.Module, only: str | None = None
) -> Iterator[tuple[Path, nnx.Variable[Any], Axes | None]]:
    """With each, its logical axes: () for one that stays whole, and None if nobody named them."""
    nodes = dict(nnx.iter_graph(module))
    for path, variable in nodes.items():
        if not isinstance(variable, nnx.Variable) or only not in (None, path[0]):
            continue
        owners = [nodes.get(path[:depth]) for depth in range(len(path))]
        axes: Axes | None = () if hasattr(owners[-1], "logical_axes") else None
        for owner, name in zip(owners, path, strict=True):
            axes = getattr(owner, "logical_axes", {}).get(name, axes)
        # A low-rank factor keeps one axis of the matrix that it adds to.
        if axes and path[-1] in ("lora_a", "lora_b"):
            axes = (axes[0], "rank") if path[-1] == "lora_a" else ("rank", axes[1])
        yield path, variable, axes


def _spec(axes: Axes | None, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """An axis that does not divide evenly stays whole."""
    if axes is None and len(shape) == 2:
        axes = ("embed", None) if shape[0] % mesh.shape.get(FSDP, 1) == 0 else (None, "embed")
    if axes is None or len(axes) != len(shape):
        return PartitionSpec()
    rules = RULES if "embed" in axes else RULES | {"rank": FSDP}
    wanted = [rules.get(name or "") for name in axes]
    sizes = [mesh.shape.get(axis, 1) for axis in wanted]
    fits = [size > 1 and length % size == 0 for size, length in zip(sizes, shape, strict=True)]
    return PartitionSpec(*(axis if ok else None for axis, ok in zip(wanted, fits, strict=True)))


# What follows runs inside a computation, and reads the mesh from the types of its arrays.


def automatic_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh of the arrays in `tree`, if it has our axes and XLA chooses the shardings on it."""
    mesh: AbstractMesh = jax.typeof(jax.tree.leaves(tree)[0]).sharding.mesh
    return mesh if _is_ours(mesh) and mesh.size > 1 and mesh.are_all_axes_auto else None


def is_gathered_for_use(module: nnx.Module) -> bool:
    mesh = automatic_mesh(module)
    return mesh is not None and mesh.shape.get(FSDP, 1) > 1


def for_use(module: ModuleT, dtype: DTypeLike | None = None, only: str | None = None) -> ModuleT:
    """A copy whose matrices are gathered over "fsdp", after rounding to `dtype` to send less.

    Left to itself, XLA would move the activations to the shards instead, logits too.
    """
    if not is_gathered_for_use(module):
        return module
    mesh, module = automatic_mesh(module), jax.tree.map(lambda x: x, module)
    assert mesh is not None
    for _, variable, axes in _variables(module, only):
        x = variable.get_value()
        spec = _spec(axes, x.shape, mesh)
        if FSDP in spec:
            if dtype is not None and axes and jax.numpy.issubdtype(x.dtype, jax.numpy.floating):
                x = _constrain(x.astype(dtype), mesh, spec)
            whole = PartitionSpec(*(None if axis == FSDP else axis for axis in spec))
            variable.set_value(_constrain(x, mesh, whole))
    return module


def keep_all_but_gathered(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for `jax.checkpoint`, by which the backward pass gathers the matrices again."""
    return bool(primitive.name != "sharding_constraint")


def split_rows(x: jax.Array, mesh: AbstractMesh | None) -> jax.Array:
    """Splits the first axis of an activation, and no other."""
    if mesh is None or len(x) % math.prod(mesh.shape[axis] for axis in row_axes(mesh)):
        return x
    return _constrain(x, mesh, PartitionSpec(row_axes(mesh)))


def _constrain(x: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    constrained: jax.Array = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return constrained


def call_sharded(
    function: Callable[..., Any], module: nnx.Module, *arguments: Any, rows: Any = None
) -> Any:
    """`function(module, *arguments)`, left to XLA if the module is split over an explicit mesh.

    The results' first axes are then split as that of `rows` is.
    """
    layouts = (jax.typeof(x).sharding for x in jax.tree.leaves(module))
    split = next((layout for layout in layouts if any(layout.spec)), None)
    if split is None or not _is_ours(split.mesh):
        return function(module, *arguments)
    first = () if rows is None else jax.typeof(rows).sharding.spec[:1]
    return _automatic(function, split.update(spec=PartitionSpec(*first)), module, *arguments)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _automatic(function: Callable[..., Any], results: NamedSharding, *arguments: Any) -> Any:
    axes = results.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*arguments)
