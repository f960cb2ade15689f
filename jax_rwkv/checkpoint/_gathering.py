"""Brings a model's values to the host one at a time, from however many devices and processes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jax_rwkv import dequantize
from jax_rwkv.checkpoint._adapters import LoRA
from jax_rwkv.checkpoint._filling import REPLACED
from jax_rwkv.checkpoint._opening import Weights
from jax_rwkv.checkpoint._slots import Slot, is_state, slots_of
from jax_rwkv.checkpoint._tensors import LazyTensor, transpose_into
from jax_rwkv.models import RWKV
from jax_rwkv.nn import LoRALinear, QuantizedLinear

ToHost = Callable[[jax.Array], np.ndarray]
DONE, FAILED = -1, -2


def _is_within_reach(x: Any) -> bool:
    return not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated


def _to_host(x: jax.Array) -> np.ndarray:
    if not _is_within_reach(x):
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    # An array keeps the host's copy of itself, so a passing one is asked.
    return np.asarray(jnp.copy(x) if getattr(x, "is_fully_addressable", False) else x)


def _layer_of(slot: Slot) -> Any:
    return slot.weight.base if isinstance(slot.weight, LoRALinear) else slot.weight


def _tensor(slot: Slot, to_host: ToHost) -> LazyTensor:
    layer = _layer_of(slot)
    if isinstance(layer, QuantizedLinear):
        dtype = jnp.dtype(layer.param_dtype)
    else:
        value = (layer.kernel if slot.is_linear else layer).get_value()
        dtype = value.dtype

    def read_rows(rows: slice) -> np.ndarray:
        if isinstance(layer, QuantizedLinear):
            array = np.asarray(dequantize(jax.tree.map(to_host, layer.matrix()), dtype))
        else:
            array = to_host(value)
        if not slot.is_linear:
            return (array.mT if slot.is_swapped else array).reshape(slot.shape)[rows]
        result = np.empty(slot.shape, dtype)
        transpose_into(result, array)
        return result[rows]

    return LazyTensor(slot.shape, dtype, read_rows)


def weights_of(model: RWKV, to_host: ToHost = _to_host) -> Weights:
    slots, loras = slots_of(model), {}
    for name, slot in slots.items():
        if isinstance(layer := slot.weight, LoRALinear):
            factors = (to_host(factor.get_value()) for factor in (layer.lora_a, layer.lora_b))
            down, up = (factor.T.astype(np.float32) for factor in factors)
            loras[name] = LoRA(down, up, layer.alpha)
    tensors = {name: _tensor(slot, to_host) for name, slot in slots.items()}
    replaced = frozenset([*filter(is_state, slots), *getattr(model, REPLACED, ())])
    return Weights(model, tensors, loras, replaced)


def _announce(request: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(request)))


def write_once(model: RWKV, write: Callable[[Weights], None]) -> None:
    """Of a model that spans processes, process 0 writes. The others send what it asks for."""
    arrays = jax.tree.leaves(model)
    is_local = all(getattr(x, "is_fully_addressable", True) for x in arrays)
    is_writer = is_local or jax.process_index() == 0
    with jax.set_mesh(None):
        if all(map(_is_within_reach, arrays)):
            if is_writer:
                write(weights_of(model))
        elif is_writer:
            _lead(arrays, lambda to_host: write(weights_of(model, to_host)))
        else:
            _follow(arrays)


def _lead(arrays: list[jax.Array], write: Callable[[ToHost], None]) -> None:
    numbers = {id(x): number for number, x in enumerate(arrays)}

    def to_host(x: jax.Array) -> np.ndarray:
        if not _is_within_reach(x):
            _announce(numbers[id(x)])
        return _to_host(x)

    outcome = FAILED
    try:
        write(to_host)
        outcome = DONE
    finally:
        _announce(outcome)


def _follow(arrays: list[jax.Array]) -> None:
    for request in iter(functools.partial(_announce, 0), DONE):
        if request == FAILED:
            raise OSError("Process 0 could not save the model; its error says why.")
        _to_host(arrays[request])
