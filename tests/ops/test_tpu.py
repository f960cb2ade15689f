"""What a TPU would be given. The programs are lowered, never compiled or run."""

import math
import re

import cases
import jax
import numpy as np
import pytest
from flax import nnx
from selection import sample

from jax_rwkv import training
from jax_rwkv._binding import extension
from jax_rwkv.models import RWKV, Config

from . import harness
from .harness import bind, with_gradients
from .meshes import make_mesh, spec_of


@pytest.fixture(autouse=True, scope="module")
def _with_kernels():
    """With the kernels installed, so that it is the lowering that has to turn them down."""
    with pytest.MonkeyPatch.context() as patch:
        if extension.emulator is not None:
            patch.setattr(extension.emulator, "is_default", True)
        jax.clear_caches()
        yield
    jax.clear_caches()


def lower(jitted, *arguments):
    return jitted.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def assert_plain_and_precise(text):
    """By default, a TPU rounds the float32 operands of a product to bfloat16."""
    assert "custom_call" not in text
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    return products


def test_the_tpu_program_is_made_of_precise_matrix_products(any_op):
    arguments = any_op.make(B=2, T=40, H=1, N=8)
    cotangents, _ = harness.expect(any_op, arguments)
    text = lower(jax.jit(with_gradients(bind(any_op, None))), arguments, cotangents)
    products = assert_plain_and_precise(text)
    # The other ops have no matrix to multiply by, or one at most 8 wide.
    assert products or not re.match("wkv[765]|gdn|kda|mm8", any_op.name)
    assert "slots" in arguments or not re.search(r"stablehlo\.(gather|scatter)", text)


@pytest.mark.parametrize("implementation", [None, "xla"])
@sample(op=lambda op: op.own_kernels, implementation=None)
def test_the_schedule_is_that_of_the_platform_lowered_for(recurrence, implementation):
    arguments = recurrence.make("bfloat16", without=recurrence.optional, B=1, T=1280, H=1, N=64)
    function = bind(recurrence, implementation)
    inputs = arguments, jax.eval_shape(function, arguments)
    text = lower(jax.jit(with_gradients(function)), *inputs)
    assert harness.trip_counts(text) == {1280 // 256}
    copies = re.findall(r"stablehlo.(?:convert|transpose|pad) .*tensor<([\dx]+)x\w+>$", text, re.M)
    sizes = {math.prod(map(int, shape.split("x"))) for shape in copies}
    assert sizes
    assert arguments["v"].size not in sizes


@pytest.mark.parametrize("op", [cases.wkv7, cases.kda], ids=lambda op: op.name)
def test_every_derivative_lowers_on_an_explicit_mesh(op):
    arguments = op.make("bfloat16", B=4, T=300, H=4, N=8)
    mesh = make_mesh("xla", "explicit")
    for name, x in arguments.items():
        sharding = jax.NamedSharding(mesh, spec_of(op.inputs[name], "BH"))
        arguments[name] = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def derivatives(arguments):
        y, push = jax.linearize(lambda k: bind(op, "xla")(arguments | {"k": k}), arguments["k"])
        return push(arguments["k"]), jax.linear_transpose(push, arguments["k"])(y)

    with jax.set_mesh(mesh):
        assert harness.trip_counts(lower(jax.jit(derivatives), arguments)) == {2}


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_a_training_step(version):
    heads = {} if version == 4 else {"head_size": 32}
    config = Config(version=version, vocab_size=64, num_layers=2, width=32, **heads)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # For Optax.
        model = nnx.eval_shape(lambda: RWKV(config, rngs=nnx.Rngs(0)))
        model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model)
        trainer = training.Trainer(model, training.optimizer(1e-3))
        text = lower(trainer._step, *trainer._arguments(np.ones((2, 9), np.int32)))
    assert assert_plain_and_precise(text)
