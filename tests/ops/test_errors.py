"""A bad call names the op, the argument, what was expected and what arrived."""

import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from .harness import bind


def refused(op, arguments, error, pattern, implementation=None):
    with pytest.raises(error, match=f"^{op.function.__name__}: (q\\.)?{pattern}"):
        bind(op, implementation)(arguments)


def test_each_argument_is_checked_for_its_shape(op):
    arguments = op.make()
    for name, x in list(arguments.items())[op.any_rank :]:
        shape = re.escape(str((*x.shape, 1)))
        refused(op, arguments | {name: x[..., None]}, ValueError, rf".*{name} must be .*{shape}")


def test_each_argument_is_checked_for_its_dtype(op):
    arguments = op.make("bfloat16")
    for name, x in arguments.items():
        wrong = jnp.zeros(x.shape, jnp.complex64)
        refused(op, arguments | {name: wrong}, TypeError, f"{name} must be .*; got complex64")


def test_each_argument_must_be_an_array(op):
    arguments = op.make()
    for name in arguments:
        refused(op, arguments | {name: [0]}, TypeError, f"{name} must be a JAX or NumPy array")


def test_float64_is_never_rounded_silently(op):
    arguments = op.make()
    for name, x in op.make("float64").items():
        if x.dtype == np.float64:
            refused(op, arguments | {name: x}, TypeError, f"{name} is float64.*jax_enable_x64")


def test_an_unknown_implementation(op):
    refused(op, op.make(), ValueError, "implementation must be .*got 'triton'", "triton")


def test_the_limits_of_the_cuda_kernel(op):
    way_out = r'\. Use implementation="xla"\.'
    if op.too_large:
        sizes, reason = op.too_large
        refused(op, op.make(T=2, **sizes), ValueError, f".*{reason}{way_out}", "cuda")
    with jax.enable_x64():
        refused(op, op.make("float64"), ValueError, f".*got float64{way_out}", "cuda")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (
            "state",
            lambda x: x[:, 0],
            ValueError,
            "state must be [B, H, N, N] = (3, 2, 64, 64) to match r; got (3, 64, 64).",
        ),
        (
            "state",
            lambda x: x[:2],
            ValueError,
            "state must be [B, H, N, N] = (3, 2, 64, 64) to match r; got (2, 2, 64, 64).",
        ),
        (
            "state",
            lambda x: x.astype(jnp.bfloat16),
            TypeError,
            "state must be float32 when r is bfloat16; got bfloat16. Pass state.astype(",
        ),
        (
            "v",
            lambda x: x.astype(np.float32),
            TypeError,
            "v must be bfloat16 to match r; got float32. Cast r, k, v, a, b to one dtype.",
        ),
        (
            "log_decay",
            lambda x: x.astype(np.float16),
            TypeError,
            "log_decay must be bfloat16 or float32 when r is bfloat16; got float16.",
        ),
        (
            "mask",
            lambda x: x.astype(np.int64),
            TypeError,
            "mask must be bool; got int64. Pass mask != 0.",
        ),
    ],
)
def test_wkv7_messages(name, change, error, message):
    arguments = cases.wkv7.make("bfloat16")
    refused(cases.wkv7, arguments | {name: change(arguments[name])}, error, re.escape(message))


@pytest.mark.parametrize(
    ("op", "name", "shape", "message"),
    [
        (cases.wkv6, "u", (128,), "u must be [H, N] = (2, 64) to match r; got (128,)."),
        (cases.wkv6, "log_decay", (2, 64), "log_decay must be [B, T, H, N] = (3, 130, 2, 64)"),
        (cases.wkv5, "log_decay", (3, 130, 2, 64), "log_decay must be [H, N] = (2, 64) to match r"),
        (cases.wkv4, "state", (3, 64, 3), "state must be [B, 3, C] = (3, 3, 64) to match k"),
    ],
    ids=["wkv6-u", "wkv6-log_decay", "wkv5-log_decay", "wkv4-state"],
)
def test_messages_of_the_earlier_generations(op, name, shape, message):
    refused(op, op.make() | {name: np.zeros(shape, np.float32)}, ValueError, re.escape(message))


def test_repeated_slots(pooled):
    arguments = pooled.make(B=2) | {"slots": np.array([3, 3])}
    refused(pooled, arguments, ValueError, "slots must be distinct")


def test_slots_without_a_pool(pooled):
    refused(pooled, pooled.make() | {"state": None}, ValueError, "with slots, .* got None")
