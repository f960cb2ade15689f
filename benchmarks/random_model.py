"""An RWKV-7 of any size with random weights, made in seconds."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_rwkv
from jax_rwkv.checkpoint import abstract_model
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import QuantizedLinear


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _draw(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Vectors in 0..1, and matrices that keep activations near 1."""
    uniform = jax.random.uniform(jax.random.key(seed), shape)
    return (uniform if len(shape) == 1 else (2 * uniform - 1) * shape[0] ** -0.5).astype(dtype)


def random_model(config: Config, param_dtype: Any, quantize: bool = False, **options: Any) -> RWKV:
    """With `quantize`, as `checkpoint.load` would give it, without gigabytes going to a file."""
    model = abstract_model(config, {"dtype": jnp.bfloat16, "param_dtype": param_dtype, **options})
    seeds = itertools.count()
    for _, module in list(nnx.iter_modules(model)) if quantize else ():
        for name, layer in list(vars(module).items()):
            if isinstance(layer, nnx.Linear):  # One at a time, so that memory has no higher peak.
                matrix = jax_rwkv.quantize(_draw(next(seeds), layer.kernel.shape, param_dtype))
                setattr(module, name, QuantizedLinear(matrix, layer, None))
    for _, node in list(nnx.iter_graph(model)):
        if isinstance(node, nnx.Param):
            node.set_value(_draw(next(seeds), node.shape, node.dtype))
    return model
