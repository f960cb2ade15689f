"""Outputs and each gradient, against float64, over dtypes and shapes."""

import cases
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from selection import (
    on_cuda,
    on_own_handlers,
    on_own_kernels,
    once_per_function,
    sample,
    unsampled_ops_only,
)

from . import harness
from .harness import check, implementations

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("dtype", DTYPES)
@on_own_handlers
@sample(implementation=("cuda", "xla"), dtype="float32")
@sample(op=lambda op: op.own_xla, dtype="float32")
def test_every_argument(op, implementation, dtype):
    check(op, implementation, op.make(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@once_per_function
@on_own_handlers(dtype="bfloat16")
def test_required_arguments_only(op, implementation, dtype):
    check(op, implementation, op.make(dtype, without=op.optional))


@once_per_function
@on_own_handlers
def test_float32_coefficients_beside_16_bit_activations(op, implementation):
    check(op, implementation, op.make("bfloat16", wide=True))


@implementations("xla", "reference")
@once_per_function
@unsampled_ops_only
def test_float64(op, implementation):
    with jax.enable_x64():
        check(op, implementation, op.make("float64"))


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        pytest.param(op, sizes, id="-".join([op.name, *(f"{a}{n}" for a, n in sizes.items())]))
        for op in cases.OPS
        for sizes in op.odd_sizes
    ],
)
@once_per_function
@on_cuda(op=lambda op: op.own_kernels and op not in cases.POOLED)
@on_cuda(op=cases.wkv5, sizes={"T": 17, "N": 48})
def test_odd_sizes(op, implementation, sizes):
    for dtype in ["float32", "bfloat16"] if implementation == "cuda" else ["float32"]:
        check(op, implementation, op.make(dtype, **sizes))


@once_per_function
@unsampled_ops_only
def test_random_calls(op, implementation):
    @hypothesis.settings(
        max_examples=12 if implementation == "cuda" else 3,  # Compiling is what takes time.
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(
        sizes=strategies.fixed_dictionaries(
            {axis: strategies.integers(*limits) for axis, limits in op.random_sizes.items()}
        ),
        dtype=strategies.sampled_from(DTYPES),
        wide=strategies.booleans(),
        without=strategies.sets(strategies.sampled_from(op.optional or [None])),
        seed=strategies.integers(0, 1000),
    )
    def check_one(sizes, dtype, wide, without, seed):
        check(op, implementation, op.make(dtype, wide=wide, without=without, seed=seed, **sizes))

    check_one()


@implementations("cuda", "xla")
@on_cuda(op=lambda op: op.own_kernels and op in cases.RECURRENCES)
def test_an_unused_output_needs_no_cotangent(op, implementation):
    arguments = op.make("bfloat16")
    for used in range(len(op.outputs)):

        def zero_the_others(*cotangents, used=used):
            for x in cotangents[:used] + cotangents[used + 1 :]:
                x[...] = 0

        cotangents, (_, expected) = harness.expect(op, arguments, edit=zero_the_others)
        function = harness.with_gradients(
            lambda arguments, used=used: [harness.bind(op, implementation)(arguments)[used]]
        )
        inputs = (arguments, [cotangents[used]])
        _, gradients = harness.compile_for(function, *inputs)(*inputs)
        harness.assert_gradients("bfloat16", gradients, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@once_per_function
@on_own_kernels
def test_every_run_gives_the_same_bits(op, implementation, dtype):
    arguments = op.make(dtype)
    cotangents, _ = harness.expect(op, arguments)
    first, *others = (harness.run(op, implementation, arguments, cotangents) for _ in range(4))
    for other in others:
        for x, y in zip(jax.tree.leaves(first), jax.tree.leaves(other), strict=True):
            np.testing.assert_array_equal(x.view(np.uint8), y.view(np.uint8))


@pytest.mark.sanitize
@implementations("cuda")
@pytest.mark.parametrize(
    ("dtype", "size", "plain"),
    [
        ("bfloat16", 64, False),
        ("bfloat16", 32, False),
        ("float16", 128, False),
        ("float32", 64, True),
        ("float32", 128, False),
    ],
)
@on_own_handlers(dtype="bfloat16")
@on_own_handlers(dtype="float32", size=128)
@sample(op=(cases.wkv6, cases.gated_deltanet), dtype="float16")
def test_small_launches(op, implementation, dtype, size, plain):
    sizes = {"B": 4, "H": 2, "N": size, "C": size + 3} | (
        {"B": 2, "T": 83} if "T" in op.sizes else {}
    )
    arguments = op.make(dtype, wide=size == 128, without=op.optional if plain else (), **sizes)
    check(op, implementation, arguments)
