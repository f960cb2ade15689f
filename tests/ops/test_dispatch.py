"""Which implementation runs where, and what the user is told."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from selection import binding, binding_of_each_kind, unsampled_ops_only

from jax_rwkv import mm8, quantize
from jax_rwkv._binding import extension
from jax_rwkv.ops.wkv7.api import default_implementation

from . import harness
from .harness import bind, with_gradients

MISSING = "installed without its CUDA kernels"


def targets(op):
    return map(harness.in_float32, op.targets)


def lower(op, implementation, *platforms, **sizes):
    """The text of the op and its gradient, as exported for these platforms."""
    arguments = op.make(**{"T": 2} | sizes)
    cotangents, _ = harness.expect(op, arguments)
    return jax.export.export(
        jax.jit(with_gradients(bind(op, implementation))),
        platforms=platforms,
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(name) for name in targets(op)],
    )(arguments, cotangents).mlir_module()


def uses_kernel(op, text):
    used = [f"custom_call @{target}(" in text for target in targets(op)]
    assert all(used) or not any(used)
    return all(used)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@unsampled_ops_only
def test_the_default_follows_the_platform(op, install):
    install(["80-virtual"])
    assert uses_kernel(op, lower(op, None, "cuda"))
    assert not uses_kernel(op, lower(op, None, "cpu"))
    assert not uses_kernel(op, lower(op, "xla", "cuda"))


@binding_of_each_kind
def test_one_export_serves_cuda_tpu_and_cpu(any_op, install):
    install(["80-virtual"])
    op, arguments = any_op, any_op.make(T=2, N=8)
    cotangents, expected = harness.expect(op, arguments)
    exported = jax.export.export(
        jax.jit(with_gradients(bind(op, None))),
        platforms=("cuda", "tpu", "cpu"),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(name) for name in targets(op)],
    )(arguments, cotangents)
    # By default, stream_aggregate is left to XLA.
    assert uses_kernel(op, exported.mlir_module()) == (op.name != "stream_aggregate")
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = (arguments, cotangents)
        actual = harness.compile_for(exported.call, *inputs)(*inputs)
    harness.assert_results(op, "float32", actual, expected)


@pytest.mark.parametrize("plain", [False, True], ids=["full", "plain"])
@unsampled_ops_only
def test_the_default_is_right_on_the_cpu_beside_the_extension(op, install, plain):
    install(["80-virtual"])
    arguments = op.make("bfloat16", without=op.optional if plain else (), T=4, N=48)
    with jax.default_device(jax.devices("cpu")[0]):
        harness.check_function(op, None, bind(op, None), arguments)


@pytest.mark.parametrize(
    ("architectures", "reason"),
    [
        ([], MISSING),
        (["80-real", "120-real"], "80-real, 120-real, which do not cover this GPU's sm_90"),
        (["90-real"], None),
    ],
)
@unsampled_ops_only
def test_falling_back_on_a_gpu_warns_once(op, install, architectures, reason):
    if reason is None and op.too_large is None:
        pytest.skip("the kernel takes every size")
    sizes, reason = ({}, reason) if reason else op.too_large
    install(architectures)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        lower(op, None, "cpu", **sizes, T=1)
        assert not caught
        for batch in (1, 2):
            assert not uses_kernel(op, lower(op, None, "cuda", **sizes, B=batch, T=1))
    assert [reason in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match=reason):
        lower(op, "cuda", "cuda", **sizes)


@pytest.mark.filterwarnings(f"ignore:.*{MISSING}")
def test_a_linear_op_can_be_transposed_without_the_kernels(install):
    install([])
    matrix, dy = np.array([[1, 2], [4, 3], [5, 9]], np.float32), np.array([1, -2], np.float32)
    q = quantize(matrix)
    (dx,) = jax.linear_transpose(lambda x: mm8(x, q), matrix[:, 0])(dy)
    np.testing.assert_allclose(dx, matrix @ dy, atol=0.1)


def test_a_required_kernel_is_refused_on_the_cpu(op, install):
    install(["90-real"])
    with pytest.raises(ValueError, match=r'need an NVIDIA GPU.*for cpu.*implementation="xla"'):
        lower(op, "cuda", "cpu")


def test_the_description_gives_the_reason(install):
    install(["90-real"])
    with jax.default_device(jax.devices("cpu")[0]):
        name, reason = default_implementation(64, "bfloat16")
    assert name == "xla"
    assert "need an NVIDIA GPU" in reason


@pytest.mark.parametrize(
    ("architecture", "covered", "not_covered"),
    [
        ("80-real", [80, 86, 89], [75, 90]),
        ("86-real", [86, 89], [80]),
        ("80-virtual", [80, 90, 120], [75]),
        ("90", [90, 100], [89]),
        ("90a-real", [90], [100]),
        ("100f", [100, 103], [120]),
    ],
)
def test_which_gpus_an_architecture_covers(architecture, covered, not_covered):
    gpus = covered + not_covered
    assert [gpu for gpu in gpus if extension.covers([architecture], gpu)] == covered


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@binding_of_each_kind
@unsampled_ops_only
def test_the_default_runs_the_cuda_kernels(op):
    harness.check_function(op, "cuda", bind(op, None), op.make("bfloat16"))
    assert default_implementation(64, "bfloat16")[0] == "cuda"
    assert "up to 128" in default_implementation(256, "bfloat16")[1]


@pytest.mark.skipif(
    not Path("/dev/nvidiactl").exists() or os.environ.get("JAX_PLATFORMS") == "cpu",
    reason="no NVIDIA driver, or JAX_PLATFORMS=cpu",
)
def test_jax_sees_this_machines_cuda_device():
    assert jax.default_backend() == "gpu", "install jax-rwkv[cuda13], or set JAX_PLATFORMS=cpu"


@binding
def test_importing_has_no_side_effects(tmp_path):
    script = """
import os, sys, jax
from jax._src import xla_bridge
environment = dict(os.environ)
import jax_rwkv
assert not xla_bridge.backends_are_initialized()
assert not {"flax", "optax", "jax_rwkv._ffi"} & set(sys.modules)
assert os.environ == environment
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
