"""mHC: the parts of the fused ops, each kind of kernel, and Sinkhorn's range."""

import cases
import jax
import numpy as np
import pytest

from jax_rwkv import mhc

from . import harness
from .harness import check, implementations

sinkhorn = cases.sinkhorn_knopp


@pytest.mark.parametrize("op", cases.MHC_PARTS, ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("dtype", "sizes"), [("bfloat16", {}), ("float16", {"S": 3, "C": 7}), ("float32", {"S": 8})]
)
def test_the_parts_on_their_own(op, implementation, dtype, sizes):
    check(op, implementation, op.make(dtype, wide=dtype == "bfloat16", **sizes))


@pytest.mark.sanitize
@implementations("cuda")
@pytest.mark.parametrize("op", [cases.pre_op, cases.post_op, cases.rmsnorm], ids=lambda op: op.name)
@pytest.mark.parametrize(("streams", "channels"), [(4, 4200), (7, 2056), (3, 2051)])
def test_more_channels_than_a_block_takes_at_once(op, implementation, streams, channels):
    check(op, implementation, op.make("bfloat16", B=1, T=3, S=streams, C=channels))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [cases.pre_op, cases.post_op, cases.rmsnorm], ids=lambda op: op.name)
def test_cuda_computes_every_token(op):
    check(op, "cuda", op.make(B=1, T=65_537, S=2, C=8))


@pytest.mark.parametrize("op", [cases.stream_mix, cases.post_op], ids=lambda op: op.name)
def test_one_matrix_for_all_tokens(op, implementation):
    arguments = op.make("bfloat16", wide=True)
    check(op, implementation, arguments | {"h_res": arguments["h_res"][0, 0]})


def test_one_token_with_flat_logits(implementation):
    arguments = {name: x[0, 0] for name, x in cases.pre_op.make().items()}
    check(cases.pre_op, implementation, arguments | {"h_res_raw": arguments["h_res_raw"].ravel()})


def test_post_op_rounds_once(implementation):
    """257 is no bfloat16, so the result would be 0 if the mixed streams were rounded first."""
    x, y = np.array([[256], [1]], "bfloat16"), np.array([-256], "bfloat16")
    ones = np.ones((2, 2), np.float32)
    out = mhc.post_op(y, x, ones[0], ones, implementation=implementation)
    np.testing.assert_array_equal(harness.widen(out), 1)


@pytest.mark.parametrize("shift", [120, -120])
def test_shifting_a_row_of_logits_changes_nothing(implementation, shift):
    logits = sinkhorn.make()["logits"]
    (expected,), _ = sinkhorn.oracle(harness.widen(logits))
    logits[..., 1, :] += shift
    (actual,), _ = check(sinkhorn, implementation, {"logits": logits})
    harness.assert_close(actual, expected, 1e-4, "the matrices")


@implementations("cuda", "xla")
@pytest.mark.parametrize(("num_iters", "eps"), [(1, 1e-8), (3, 0.25), (21, 0), (47, 1e-8)])
def test_iterations_and_eps(implementation, num_iters, eps):
    op = sinkhorn.with_options(num_iters=num_iters, eps=eps)
    # Logits this far apart converge slowly, so that each iteration shows.
    check(op, implementation, {"logits": 4 * op.make(S=3)["logits"]})


@pytest.mark.parametrize("shift", [-120, -np.inf])
def test_a_column_that_underflows_at_first(implementation, shift):
    logits = sinkhorn.make()["logits"]
    logits[..., 2] += shift
    (matrices,), _ = check(sinkhorn, implementation, {"logits": logits})
    np.testing.assert_allclose(matrices[..., 2].sum(-1), np.isfinite(shift), atol=1e-5)


def test_rmsnorm_of_small_and_large_float16(implementation):
    op = cases.rmsnorm.with_options(eps=1e-5)
    arguments = op.make("float16")
    arguments["x"][0, 1:] /= 300
    arguments["x"][0, 0] = 0
    arguments["x"][1] *= 10_000
    (y,), _ = check(op, implementation, arguments)
    by_default = mhc.rmsnorm(arguments["x"], implementation=implementation)
    harness.assert_close(by_default, harness.widen(y), 1e-3, "y with the default eps")


@pytest.mark.parametrize("op", [cases.pre_op, cases.post_op], ids=lambda op: op.name)
def test_cuda_makes_one_call_on_x_in_each_direction(op):
    arguments = op.make("bfloat16", wide=True, C=4096)
    cotangents, _ = harness.expect(op, arguments)
    function = harness.with_gradients(harness.bind(op, "cuda"))
    text = jax.jit(function).lower(arguments, cotangents).as_text()
    assert [text.count(f"custom_call @{target}(") for target in op.targets[:2]] == [1, 1]
    memory = harness.compile_for(function, arguments, cotangents).memory_analysis()
    assert memory.temp_size_in_bytes < arguments["x"].nbytes / 2


@pytest.mark.usefixtures("kernels_by_default")
def test_only_aggregating_is_left_to_xla_by_default():
    for op in cases.MHC_PARTS:
        text = jax.jit(harness.bind(op, None)).lower(op.make()).as_text()
        assert (f"custom_call @{op.targets[0]}(" in text) == (op.name != "stream_aggregate")


def test_bad_calls():
    logits = np.zeros((2, 2), np.float32)
    with pytest.raises(ValueError, match=r"logits must be \[..., n, n\]; got shape \(2, 1\)"):
        mhc.sinkhorn_knopp(logits[:, :1])
    with pytest.raises(ValueError, match="num_iters must be at least 1; got 0"):
        mhc.sinkhorn_knopp(logits, 0)
    with pytest.raises(TypeError, match="num_iters must be a Python int"):
        jax.jit(mhc.sinkhorn_knopp)(logits, 3)
    with pytest.raises(ValueError, match="eps must be finite and at least 0; got -1"):
        mhc.rmsnorm(logits, -1)
    with pytest.raises(ValueError, match="at least one stream"):
        mhc.stream_mix(logits[:0], logits[:0, :0])
    with pytest.raises(ValueError, match=r"h_post must be \[..., n\] = \(2, 2\) to match y"):
        mhc.stream_distribute(logits, logits[0])
