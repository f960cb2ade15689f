"""Between steps, holds float32 matrices as the bfloat16 that products take, and the other 16 bits.

A step then casts none of them, keeps no second copy, and reads their gradients in 16 bits, as the
products give them. Nothing is lost: joining the halves gives the same float32 back.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import DictKey, keystr

from jax_rwkv.models import RWKV
from jax_rwkv.ops import adamw


class Halves:
    """Changes `parameters`, nested dictionaries, in place and an array at a time, to save memory.

    Attributes:
      low_bits: of the parameters that are split now, by `keystr`.
    """

    def __init__(self, model: nnx.Module | None, parameters: Any) -> None:
        # Another network might also use a layer's matrix in float32, as a tied embedding does.
        layers = nnx.iter_modules(model) if isinstance(model, RWKV) else ()
        paths = [
            (*path, "kernel")
            for path, layer in layers
            if type(layer) is nnx.Linear and layer.dtype == jnp.bfloat16 and path[-1] != "base"
        ]
        wide = {keystr(at) for at, x in jax.tree.leaves_with_path(parameters) if x.dtype == "f4"}
        named = {keystr(tuple(map(DictKey, path))): path for path in paths}
        self._paths = {name: path for name, path in named.items() if name in wide}
        self.low_bits: dict[str, jax.Array] = {}

    def split(self, parameters: Any) -> None:
        for name in self._paths.keys() - self.low_bits.keys():
            layer = self._layer(parameters, name)
            whole = layer["kernel"]
            layer["kernel"], self.low_bits[name] = _run(adamw.split, whole)
            if isinstance(whole, jax.Array):
                whole.delete()  # The model still refers to it.

    def join(self, parameters: Any) -> None:
        for name in list(self.low_bits):
            layer = self._layer(parameters, name)
            whole = _run(adamw.join, layer["kernel"], self.low_bits[name])
            layer["kernel"], _ = whole, self.low_bits.pop(name)

    def _layer(self, parameters: Any, name: str) -> Any:
        return functools.reduce(dict.__getitem__, self._paths[name][:-1], parameters)


def _run(function: Any, first: Any, *rest: Any) -> Any:
    if not isinstance(first, jax.ShapeDtypeStruct):
        return function(first, *rest)
    results = jax.eval_shape(function, first, *rest)
    return jax.tree.map(lambda x: first.update(dtype=x.dtype), results)
