"""The products that every layer is made of. CI repeats this on the newest JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import nn
from jax_rwkv._binding import _sums
from jax_rwkv.nn import _numerics
from jax_rwkv.ops import rwkv7_block

NUMERICS = _numerics.Numerics(jnp.dtype("bfloat16"), jnp.dtype("float32"))


def linear(x, matrix, out_dtype=None):
    layer = NUMERICS.linear(*matrix.shape, jax.nn.initializers.zeros, nnx.Rngs(0), out_dtype)
    layer.kernel[...] = matrix
    return layer(x)


def low_rank(x, matrix):
    return rwkv7_block.products([x], [matrix.astype(x.dtype)], ["none"], implementation="xla")[0]


@pytest.mark.parametrize("guarded", sorted({_sums.SUMS_NARROWLY, True}))
@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (linear, "bfloat16"),
        (functools.partial(linear, out_dtype=jnp.float32), "float32"),
        (NUMERICS.matmul, "bfloat16"),
        (low_rank, "bfloat16"),
    ],
    ids=["linear", "wide linear", "matmul", "low rank"],
)
def test_a_matrix_s_gradient_is_summed_in_float32(monkeypatch, guarded, product, dtype):
    monkeypatch.setattr(_sums, "SUMS_NARROWLY", guarded)
    rng = np.random.default_rng(0)
    x, matrix, cotangent = (
        rng.normal(size=shape).astype(jnp.bfloat16).astype(np.float64)
        for shape in [(2, 300, 24), (24, 40), (2, 300, 40)]
    )

    @jax.jit
    def run(x, matrix, cotangent):
        y, pull_back = jax.vjp(product, x, matrix)
        return y, *pull_back(cotangent)

    actual = run(x.astype(jnp.bfloat16), matrix.astype(np.float32), cotangent.astype(dtype))
    assert actual[0].dtype == dtype
    expected = x @ matrix, cotangent @ matrix.T, np.tensordot(x, cotangent, ((0, 1), (0, 1)))
    for got, right in zip(actual, expected, strict=True):
        # One rounding to bfloat16 costs about 1.7e-3, and a sum in bfloat16 2e-2.
        assert np.linalg.norm(np.asarray(got, np.float64) - right) < 2**-8 * np.linalg.norm(right)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is guarded")
@pytest.mark.parametrize("implementation", ["xla", "cuda"])
@pytest.mark.parametrize("version", [nn.rwkv4, nn.rwkv5, nn.rwkv6, nn.rwkv7])
def test_no_product_of_a_block_escapes_the_guard(monkeypatch, version, implementation):
    monkeypatch.setattr(_sums, "SUMS_NARROWLY", True)
    options = {"dtype": jnp.bfloat16, "implementation": implementation}
    block = nnx.eval_shape(lambda: version.Block(128, rngs=nnx.Rngs(0), **options))
    gradient = jax.jit(jax.grad(lambda block, x: block(x)[0].sum()))
    lines = gradient.lower(block, jnp.zeros((2, 64, 128))).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert not [line for line in products if line.endswith("bf16>")]
