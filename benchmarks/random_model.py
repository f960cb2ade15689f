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


def _released(layers: int, width: int, *ranks: int) -> Config:
    names = "decay_rank", "rate_rank", "value_rank", "gate_rank"
    sizes = dict(zip(names, ranks, strict=True))
    return Config(version=7, vocab_size=65_536, num_layers=layers, width=width, **sizes)


SIZES = {
    "tiny": Config(version=7, vocab_size=64, num_layers=3, width=64),
    "0.1B": _released(12, 768, 64, 64, 32, 128),
    "0.4B": _released(24, 1024, 64, 64, 32, 128),
    "1.5B": _released(24, 2048, 96, 96, 64, 256),
    "2.9B": _released(32, 2560, 96, 96, 64, 320),
    "7.2B": _released(32, 4096, 128, 128, 96, 480),
    "13.3B": _released(61, 4096, 192, 192, 128, 384),
}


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
