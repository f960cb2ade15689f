"""A canary for each use of JAX's internals, on toy primitives: a failure names what JAX changed."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_rwkv
from jax_rwkv._binding import _internals

pytestmark = pytest.mark.binding

X = np.arange(8, dtype=np.float32)


def doubling(lower=None, results=1):
    primitive = _internals.new_primitive(
        "canary", lambda x: [x] * results, lambda x: [2 * x] * results
    )
    _internals.set_lowering(primitive, lower or (lambda it: it.inline(lambda x: [2 * x] * results)))
    return primitive


def mesh():
    return jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))


def test_no_other_file_uses_them():
    unstable = r"jax\.(_src|extend|interpreters|experimental\.custom_part)"
    unstable += "|module_context|manual_axis_type"
    files = Path(jax_rwkv.__file__).parent.rglob("*.py")
    assert [p.name for p in files if re.search(unstable, p.read_text("utf-8"))] == ["_internals.py"]


def test_a_primitive_runs_eagerly_and_by_the_rule_of_its_platform():
    primitive = doubling()
    assert primitive.bind(jnp.float32(3)) == jax.jit(primitive.bind)(jnp.float32(3)) == [6]
    _internals.set_lowering(primitive, lambda it: it.inline(lambda x: [jnp.sin(x)]), "tpu")
    exported = jax.export.export(jax.jit(primitive.bind), platforms=["tpu"])(X)
    assert "stablehlo.sine" in exported.mlir_module()


def test_a_zero_tangent_is_none_and_a_zero_cotangent_an_array():
    primitive = _internals.new_primitive("canary", lambda x, y: [x, x], lambda x, y: [x * y] * 2)

    def push_forward(primals, tangents):
        assert tangents[1] is None
        return primitive.bind(*primals), primitive.bind(tangents[0], primals[1])

    _internals.set_jvp(primitive, push_forward)
    _internals.set_transpose(primitive, lambda both, _, y: [(both[0] + both[1]) * y, None])
    assert jax.grad(lambda x: primitive.bind(x, jnp.float32(5))[0])(jnp.float32(1)) == 5


def test_a_rule_may_give_none_for_a_zero_tangent():
    primitive = doubling(results=2)
    _internals.set_jvp(primitive, lambda xs, dxs: (primitive.bind(*xs), [2 * dxs[0], None]))
    assert jax.jvp(primitive.bind, [3.0], [1.0])[1] == [2, 0]


def test_a_mapped_axis_moves_to_the_front():
    def rule(axis, operands, positions):
        assert axis.size == 4
        assert axis.to_front(jnp.zeros(3), None).shape == (4, 3)
        return [axis.to_front(*operands, *positions)], [0]

    primitive = doubling()
    _internals.set_vmap(primitive, rule)
    np.testing.assert_array_equal(
        jax.vmap(primitive.bind, 1)(X.reshape(2, 4))[0], X.reshape(2, 4).T
    )


def test_an_unused_last_result_takes_the_shortcut():
    long, short = doubling(results=2), doubling(lambda it: it.inline(lambda x: [-x]))
    _internals.set_shortcut(long, short, 1)
    assert jax.jit(lambda x: long.bind(x)[0])(X)[1] == -1
    assert jax.jit(lambda x: long.bind(x)[1])(X)[1] == 2


def test_types_keep_the_axes_that_they_vary_over():
    def body(x):
        aval = jax.typeof(x)
        zeros = _internals.zeros_of(
            _internals.retyped(aval, (3,), np.dtype("int32"), aval.sharding)
        )
        assert _internals.varying_axes(jax.typeof(zeros)) == {"x"}
        assert not _internals.varying_axes(jax.typeof(jnp.zeros(3)))
        return zeros

    spec = PartitionSpec("x")
    result = jax.eval_shape(jax.shard_map(body, mesh=mesh(), in_specs=spec, out_specs=spec), X)
    assert (result.shape, result.dtype) == ((24,), np.int32)


def test_a_lowering_knows_its_devices_and_whether_it_is_exported():
    seen = []

    def lower(lowering):
        seen.append((lowering.device_count, lowering.may_call_python))
        return lowering.operands

    bind, spec = doubling(lower).bind, PartitionSpec("x")
    jax.jit(bind).lower(X)
    jax.jit(bind).lower(jax.device_put(X, NamedSharding(mesh(), spec)))
    jax.jit(jax.shard_map(bind, mesh=mesh(), in_specs=spec, out_specs=spec)).lower(X)
    jax.export.export(jax.jit(bind))(X)
    assert seen == [(1, True), (8, True), (None, True), (1, False)]


def test_a_lowering_can_be_partitioned_from_python():
    def partition(mesh, operands, results):
        shardings = tuple(x.sharding for x in operands)
        return mesh, lambda part: [part + len(part)], list(shardings), shardings

    def lower(lowering):
        parts = jax.sharding.AbstractMesh((8,), ("part",))
        return lowering.inline_partitioned(lambda x: [x], parts, partition, sharding_rule="i -> i")

    x = jax.device_put(X, NamedSharding(mesh(), PartitionSpec("x")))
    np.testing.assert_array_equal(jax.jit(doubling(lower).bind)(x)[0], X + 1)


@pytest.mark.parametrize(
    "expected",
    [
        "stablehlo.slice",
        "@jax_rwkv_canary(",
        "(tensor<4x1xf32>) -> tensor<4x2xf32>",
        "operand_layouts = [dense<[0, 1]>",
        'num_batch_dims = "1"',
        "sdy.op_sharding_rule<([i, j])->([i, k])",
    ],
)
def test_a_handler_is_shown_cut_and_transposed_with_its_rule(expected):
    buffers = [_internals.Buffer((rows, 4), np.dtype("float32"), (1, 0)) for rows in (1, 2)]
    rule = 1, "([i, j])->([i, k]) {i=4, j=1, k=2} need_replication={j, k}"
    primitive = doubling(lambda it: it.call_handler("jax_rwkv_canary", buffers, {}, {}, rule))
    assert expected in jax.jit(primitive.bind).lower(X.reshape(2, 4)).as_text()
