"""Runs an op split over 8 devices."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from . import harness
from .harness import bind, with_gradients

MESH_AXES = {"B": "rows", "H": "heads", "C": "heads", "O": "heads"}
SIZES = {"B": 8, "T": 4, "H": 4, "N": 64}
modes = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])


def make_mesh(implementation, mode):
    devices = jax.devices() if implementation == "cuda" else jax.devices("cpu")
    # With fewer GPUs, a mesh of one still takes the kernels through the partitioner.
    shape = (4, 2) if len(devices) >= 8 else (1, 1)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("rows", "heads"), (kind, kind), devices=devices[:8])


def spec_of(axes, split):
    """`split` is the axes to split as usual, or the mesh axis for each."""
    left = dict(split) if isinstance(split, dict) else {axis: MESH_AXES[axis] for axis in split}
    return PartitionSpec(*(left.pop(axis, None) for axis in axes))


def check_sharded(
    op, implementation, mode, arguments, split, function=None, replicated=(), as_asked=True
):
    """Checks values and gradients, and returns the compiled program's text.

    Unless `as_asked`, the op may shard its outputs otherwise than by `split`.
    """
    mesh, function = make_mesh(implementation, mode), function or bind(op, implementation)
    inputs = {
        name: spec_of(op.inputs[name], "" if name in replicated else split) for name in arguments
    }
    outputs = tuple(spec_of(axes, split) for axes in op.outputs.values())
    if mode == "shard_map":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(inputs,), out_specs=outputs, check_vma=True
        )
    cotangents, expected = harness.expect(op, arguments)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (inputs, outputs))
    placed = jax.device_put((arguments, tuple(cotangents)), shardings)
    with jax.set_mesh(mesh):
        if mode == "explicit" and not as_asked:  # A cotangent must be sharded as its output is.
            results = jax.tree.map(lambda x: x.sharding.spec, jax.eval_shape(function, placed[0]))
            placed = placed[0], jax.device_put(placed[1], results)
        targets = harness.targets_of(op, implementation)
        compiled = harness.compile_for(with_gradients(function), *placed, targets=targets)
        actual = compiled(*placed)
    harness.assert_results(op, harness.dtype_of(arguments), actual, expected)
    return compiled.as_text()


def assert_nothing_moves(text, allowed=()):
    for collective in ("all-gather", "all-to-all", "collective-permute", "all-reduce"):
        assert collective in allowed or collective not in text
