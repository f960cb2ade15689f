"""A deferred function, on a toy: x * y^3, and twice that off the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rwkv._binding import Deferred

pytestmark = pytest.mark.binding


class Toy(Deferred):
    def __init__(self):
        self.traced = set()

    def output_types(self, operands):
        return [operands[0]]

    residual_types = output_types

    def define(self, on_cpu, x, y):
        self.traced.add(("define", on_cpu))
        return [(2 - on_cpu) * x * y**3]

    def forward(self, on_cpu, x, y):
        self.traced.add(("forward", on_cpu))
        return [(2 - on_cpu) * x * y**3, (2 - on_cpu) * y**2]

    def backward(self, on_cpu, moving, operands, residuals, cotangents):
        self.traced.add(("backward", on_cpu))
        (x, y), (square,), (dz,) = operands, residuals, cotangents
        return [(dz * square * y, 3 * dz * square * x)[i] for i in moving]


@pytest.fixture(autouse=True)
def _on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_gradient_traces_two_passes_for_one_platform_and_only_when_lowered(platform):
    toy = Toy()
    traced = jax.jit(jax.grad(lambda x, y: toy(x, y)[0])).trace(jnp.float32(1), jnp.float32(2))
    assert not toy.traced
    traced.lower(lowering_platforms=(platform,))
    assert toy.traced == {("forward", platform == "cpu"), ("backward", platform == "cpu")}


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_derivatives_of_either_mode_compose(inner, outer):
    toy, point = Toy(), jnp.array([5.0, 2.0])
    first = inner(lambda point: toy(*point)[0])
    np.testing.assert_array_equal(jax.jit(first)(point), [8, 60])
    np.testing.assert_array_equal(jax.jit(outer(first))(point), [[0, 12], [12, 60]])


def test_a_gradient_transposes_back():
    x, y = jnp.float32(5), jnp.float32(2)
    _, pull_back = jax.vjp(lambda y: Toy()(x, y)[0], y)
    assert jax.linear_transpose(pull_back, x)((jnp.float32(1),)) == (60,)
