"""Empty arrays under `shard_map`, where jax 0.11.2's compiler crashes if one is used."""

import cases
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from . import harness
from .meshes import make_mesh

EMPTY = [
    pytest.param(op, sizes, id=f"{op.name}-{axis}0")
    for op in cases.EVERY_FUNCTION
    for sizes in op.odd_sizes
    for axis, size in sizes.items()
    if size == 0
]


@pytest.mark.binding
@pytest.mark.parametrize(("op", "sizes"), EMPTY)
def test_an_op_uses_no_empty_operand_or_cotangent(op, sizes):
    arguments = op.make(**sizes)
    cotangents, expected = harness.expect(op, arguments)
    function = harness.with_gradients(harness.bind(op, "xla"))
    beside_another = jax.shard_map(
        lambda other, *inputs: (other + 1, function(*inputs)),
        mesh=make_mesh("xla", "shard_map"),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
    )
    inputs = np.ones(2, np.float32), arguments, cotangents
    _, actual = harness.compile_for(beside_another, *inputs)(*inputs)
    harness.assert_results(op, "float32", actual, expected)
