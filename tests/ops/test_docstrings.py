"""Every public op's docstring has an example, which prints what it shows, to two decimals."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rwkv

OPS = {
    f"{module.__name__}.{name}": value
    for module in (jax_rwkv, jax_rwkv.mhc, jax_rwkv.parallel)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
}


@pytest.mark.parametrize("name", OPS)
def test_the_example_calls_the_op_and_holds(name):
    names = {"jax": jax, "jnp": jnp, "jax_rwkv": jax_rwkv}
    test = doctest.DocTestParser().get_doctest(OPS[name].__doc__, names, name, None, None)
    assert any(f"{name}(" in example.source for example in test.examples), "it has no example"
    assert any(example.want for example in test.examples), "its example shows no result"
    with np.printoptions(precision=2, suppress=True):
        assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
