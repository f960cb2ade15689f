"""The uint8 format and its product: official results, awkward matrices, memory and sharding."""

import dataclasses

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from selection import binding

from jax_rwkv import QuantizedMatrix, dequantize, mm8, quantize
from jax_rwkv.export import disabled_checks

from . import harness
from .harness import assert_close, check, implementations
from .meshes import assert_nothing_moves, check_sharded, make_mesh, modes


def exact(q):
    return cases.mm8.oracle(np.eye(len(q.values)), *harness.widen(tuple(q)))[0][0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture(params=["tall", "wide"])
def official(request, reference_dir):
    with np.load(reference_dir / "mm8.npz") as data:
        return {n[5:]: data[n] for n in data.files if n.startswith(request.param)}


def test_quantize_matches_the_official_quantiser(official):
    q = quantize(official["w_float"])
    np.testing.assert_array_equal(q.values, official["w_uint8"])
    for name in ("mx", "rx", "my", "ry"):
        np.testing.assert_allclose(getattr(q, name), official[name].ravel(), rtol=1e-6)
    assert_close(dequantize(q), exact(q), 1e-6, "the dequantised matrix")


def test_quantize_divides_as_the_official_quantiser_does():
    """Weights of a few bits often lie on the edge of a level, where the last bit decides."""
    weight = normal(300, 400).astype(jnp.bfloat16).astype(np.float32)
    rest = weight - weight.min(0)
    rest -= rest.min(1, keepdims=True)
    rest /= rest.max(0)
    rest /= rest.max(1, keepdims=True)
    np.testing.assert_array_equal(quantize(weight).values, np.minimum(np.floor(rest * 256), 255))


def test_mm8_matches_the_official_runtime(official, implementation):
    vectors = (official[name].ravel() for name in ("mx", "rx", "my", "ry"))
    q = QuantizedMatrix(official["w_uint8"], *vectors)
    assert_close(mm8(official["x"], q, implementation=implementation), official["y"], 1e-4, "y")


@pytest.mark.parametrize("shape", [(9, 6), (6, 9), (1, 5)], ids=str)
@pytest.mark.parametrize("flat", [np.s_[:], np.s_[0], np.s_[:, 2]], ids=["all", "row", "column"])
def test_flat_weights_round_trip(shape, flat):
    for constant in (0, -7):
        weight = normal(*shape)
        weight[flat] = constant
        restored = dequantize(quantize(weight))
        np.testing.assert_allclose(restored, weight, rtol=1e-6, atol=np.ptp(weight) / 256)


def test_float16_sums_do_not_overflow(implementation):
    q = quantize(0.5 + 0.01 * normal(4096, 16))
    x = np.full((1, 4096), 60, np.float16)
    y = mm8(x, q, out_dtype=jnp.float32, implementation=implementation)
    assert y.dtype == jnp.float32
    np.testing.assert_allclose(y, 122_880, rtol=3e-3)


@implementations("cuda", "xla")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_outlying_weights_and_an_offset_in_x(implementation, dtype):
    """Most bytes then lie far from 128, and the terms of the kernel's sum nearly cancel."""
    weight = normal(256, 64)
    weight[np.arange(64), np.arange(64)] = 60
    weight[100] = -3
    q, x = quantize(weight), (1 + normal(4, 256, seed=1)).astype(jnp.dtype(dtype))
    x[:, :64] = 0
    y = mm8(x, q, implementation=implementation)
    assert_close(y, harness.widen(x) @ exact(q), harness.BOUNDS[dtype][0], "y")


@implementations("cuda", "xla")
@pytest.mark.parametrize(("dtype", "out"), [("bfloat16", "float32"), ("float32", "float16")])
def test_the_gradient_through_another_output_dtype(implementation, dtype, out):
    q, x = quantize(normal(40, 24)), normal(3, 40).astype(jnp.dtype(dtype))
    dy = normal(3, 24).astype(jnp.dtype(out))
    y, pull_back = jax.vjp(lambda x: mm8(x, q, out_dtype=out, implementation=implementation), x)
    (dx,) = pull_back(dy)
    assert (y.dtype, dx.dtype) == (dy.dtype, x.dtype)
    assert_close(dx, harness.widen(dy) @ exact(q).T, harness.BOUNDS[dtype][1], "dx")


@pytest.mark.sanitize
@implementations("cuda")
@pytest.mark.parametrize(
    ("dtype", "rows", "inputs", "outputs"),
    [
        ("bfloat16", 1, 2500, 144),  # Two chunks of x, and splits.
        ("bfloat16", 3, 2504, 144),  # Each decoding kernel, with splits and without.
        ("float16", 8, 504, 272),
        ("bfloat16", 9, 1032, 48),
        ("float16", 16, 504, 272),
        ("bfloat16", 1, 4616, 16),  # More splits than one batch of sums, the last one empty.
        ("float16", 16, 1101, 131),  # Unaligned bytes.
        ("bfloat16", 17, 500, 130),  # Each tiling with no split, and more steps than stages.
        ("bfloat16", 2, 511, 16),
        ("float16", 40, 300, 272),
        ("float16", 130, 330, 272),
        ("bfloat16", 20, 603, 48),  # The wide tilings, with splits.
        ("bfloat16", 70, 603, 48),
        ("float32", 65, 100, 16),
        ("float32", 65, 1100, 33),  # Many rows, but unaligned bytes.
    ],
)
def test_each_tiling(implementation, dtype, rows, inputs, outputs):
    check(cases.mm8, implementation, cases.mm8.make(dtype, B=1, T=rows, I=inputs, O=outputs))


@implementations("cuda")
@pytest.mark.parametrize("rows", [1, 65])
def test_every_byte_converts_exactly(implementation, rows):
    values = np.resize(np.arange(257) % 256, (8, 512)).astype(np.uint8)
    zeros, ones = np.zeros(512, np.float32), np.ones(512, np.float32)
    q = QuantizedMatrix(values, zeros, ones, zeros[:8], ones[:8])
    x = np.eye(8, dtype=jnp.bfloat16)[np.arange(rows) % 8]
    y = mm8(x, q, out_dtype=jnp.float32, implementation=implementation)
    np.testing.assert_array_equal(y, values[np.arange(rows) % 8] + 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [3000, 3024])
@pytest.mark.parametrize("rows", [1, 16, 64, 256, 300])
def test_cuda_on_a_matrix_of_real_size(rows, outputs):
    q = quantize(normal(4096, outputs))
    weight = harness.widen(dequantize(q))
    for dtype in ("bfloat16", "float32"):
        x = normal(rows, 4096).astype(jnp.dtype(dtype))
        y = mm8(x, q, implementation="cuda")
        assert_close(y, harness.widen(x) @ weight, harness.BOUNDS[dtype][0], "y")


@implementations("cuda")
def test_many_rows_take_xlas_product(implementation):
    arguments = cases.mm8.make("bfloat16", B=1, T=257)
    compiled = harness.check_function(cases.mm8, None, harness.bind(cases.mm8, "cuda"), arguments)
    assert 'custom_call_target="jax_rwkv_mm8' not in compiled.as_text()


@pytest.mark.parametrize("rows", [8, 256])
def test_cuda_neither_dequantises_nor_copies_the_matrix_under_vmap(rows):
    q = jax.eval_shape(quantize, jax.ShapeDtypeStruct((4096, 16384), jnp.float32))
    x = jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16)
    mapped = jax.vmap(lambda x, q: mm8(x, q, implementation="cuda"), (0, None))
    compiled = harness.compile_for(mapped, x, q, targets=cases.mm8.targets)
    assert compiled.memory_analysis().temp_size_in_bytes < q.values.size / 4


@implementations("cuda", "xla")
def test_a_gradient_through_many_layers_holds_few_dequantised_matrices(implementation):
    if jax.default_backend() == "cpu":
        pytest.skip("a CPU's schedule starts all independent work at once")
    layers, size = 24, 4096
    q = jax.eval_shape(quantize, jax.ShapeDtypeStruct((size, size), jnp.float32))
    x = jax.ShapeDtypeStruct((264, size), jnp.bfloat16)

    def loss(x, matrices):
        for q in matrices:
            x = jnp.tanh(mm8(x, q, implementation=implementation))
        return x.sum()

    memory = harness.compile_for(jax.grad(loss), x, [q] * layers).memory_analysis()
    assert memory.temp_size_in_bytes < layers * 2 * size**2 / 2


@implementations("cuda", "xla")
@pytest.mark.parametrize("rows", [7, 264])
def test_the_product_can_be_transposed(implementation, rows):
    q, x, dy = quantize(normal(40, 24)), normal(rows, 40), normal(rows, 24)
    (dx,) = jax.linear_transpose(lambda x: mm8(x, q, implementation=implementation), x)(dy)
    assert_close(dx, dy @ exact(q).T, 1e-4, "dx")


@implementations("cuda", "xla")
def test_the_gradient_for_x_keeps_no_activation_and_no_dequantised_matrix(implementation):
    q, x = quantize(normal(40, 24)), normal(7, 40)
    _, pull_back = jax.vjp(lambda x: mm8(x, q, implementation=implementation), x)
    assert [saved.dtype for saved in jax.tree.leaves(pull_back) if saved.ndim > 1] == [np.uint8]


@implementations("cuda", "xla")
@modes
@binding(implementation="cuda")
def test_rows_and_columns_are_split(implementation, mode):
    arguments = cases.mm8.make("bfloat16", B=8)
    text = check_sharded(cases.mm8, implementation, mode, arguments, "BO")
    assert_nothing_moves(text, allowed=["all-reduce"])  # Gradients sum over the other's axis.


@implementations("cuda")
def test_many_rows_are_split_in_auto_mode_too(implementation):
    arguments = cases.mm8.make("bfloat16", B=8, T=40)
    op = dataclasses.replace(cases.mm8, targets=())  # XLA's product takes these.
    text = check_sharded(op, implementation, "auto", arguments, "BO")
    assert_nothing_moves(text, allowed=["all-reduce"])


@implementations("cuda", "xla")
def test_explicit_mode_with_vmap_and_with_a_sharded_contraction(implementation):
    q, x = quantize(normal(32, 16)), normal(8, 2, 32)
    expected, q = x @ exact(q), jax.device_get(q)
    with jax.set_mesh(make_mesh(implementation, "explicit")):
        function = jax.vmap(lambda x: mm8(x, q, implementation=implementation))
        assert_close(function(jax.device_put(x, jax.P("rows"))), expected, 1e-4, "y")
        with pytest.raises(ValueError, match=r"`in` may not be sharded.*jax\.sharding\.reshard"):
            function(jax.device_put(x, jax.P(None, None, "rows")))


def test_bad_calls():
    q = quantize(normal(4, 3))
    with pytest.raises(TypeError, match=r"mm8: q must be a QuantizedMatrix.*quantize\(weight\)"):
        mm8(normal(4), normal(4, 3))
    with pytest.raises(ValueError, match=r"mm8: x must be \[..., in\] = \(2, 4\).*got \(2, 3\)"):
        mm8(normal(2, 3), q)
    with pytest.raises(TypeError, match=r"mm8: out_dtype must be one of .*; got int32"):
        mm8(normal(4), q, out_dtype=jnp.int32)
    with pytest.raises(TypeError, match="dequantize: dtype is float64, which needs jax_enable_x64"):
        dequantize(q, np.float64)
    with pytest.raises(ValueError, match=r"quantize: weight must be \[in, out\]; got shape \(4,\)"):
        quantize(normal(4))
    with pytest.raises(ValueError, match="quantize: weight must not be empty"):
        quantize(normal(0, 4))


@implementations("cuda")
@pytest.mark.parametrize("way", ["vmap", "export", "partial shard_map"])
def test_auto_mode_within_other_transformations(implementation, way):
    q, x, mesh = quantize(normal(32, 16)), normal(8, 2, 32), make_mesh(implementation, "auto")
    expected, q = x @ exact(q), jax.device_get(q)

    def product(x):
        return mm8(x, q, implementation=implementation)

    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P("rows", "heads"))
        if way == "vmap":
            function = harness.compile_for(jax.vmap(product), x, targets=cases.mm8.targets)
            assert_nothing_moves(function.as_text())
        elif way == "export":
            function = jax.export.export(jax.jit(product), disabled_checks=disabled_checks())(
                x
            ).call
        else:
            specs = {"in_specs": jax.P("rows"), "out_specs": jax.P("rows")}
            function = jax.jit(jax.shard_map(product, axis_names={"rows"}, **specs))
        assert_close(function(x), expected, 1e-4, "y")
