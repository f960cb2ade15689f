"""An RWKV-7 of any size with random weights, made in seconds."""

import functools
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
    for seed, (_, node) in enumerate(list(nnx.iter_graph(model))):
        if isinstance(node, nnx.Param):
            node.set_value(_draw(seed, node.shape, node.dtype))
    if quantize:
        for _, module in list(nnx.iter_modules(model)):
            for name, layer in list(vars(module).items()):
                if isinstance(layer, nnx.Linear):
                    matrix = jax_rwkv.quantize(layer.kernel[...])
                    setattr(module, name, QuantizedLinear(matrix, layer, None))
    return model
