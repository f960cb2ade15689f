"""Streams a file's tensors into a model, on its devices."""

import collections
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_rwkv import quantize, sharding
from jax_rwkv.checkpoint._adapters import LoRA
from jax_rwkv.checkpoint._opening import Weights
from jax_rwkv.checkpoint._rounding import cast
from jax_rwkv.checkpoint._slots import Slot, is_state, slots_of
from jax_rwkv.checkpoint._tensors import LazyTensor, transpose_into
from jax_rwkv.nn import LoRALinear, QuantizedLinear

CPU_ALIGNMENT = 64
MOST_READERS = 8
REPLACED = "replaced_by_adapters"  # A model's attribute, by which `save_adapter` keeps them.


def _aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Memory that JAX's CPU backend takes over as it is, without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CPU_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % CPU_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _read(slot: Slot, tensor: LazyTensor) -> np.ndarray:
    if len(slot.model_shape) != 2:
        return (tensor.swapped() if slot.is_swapped else tensor).read().reshape(slot.model_shape)
    array = _aligned_array(slot.model_shape, tensor.dtype)
    for rows, band in tensor.bands():
        if slot.is_swapped:
            transpose_into(array[:, rows], band)
        else:
            array[rows] = band
    return array


def _read_ahead(
    read: Callable[[str], np.ndarray], names: Sequence[str], readers: int
) -> Iterator[np.ndarray]:
    """As `map`, in threads. No more than `readers` results wait in memory."""
    with ThreadPoolExecutor(readers) as threads:
        pending: collections.deque[Future[np.ndarray]] = collections.deque()
        for name in names:
            pending.append(threads.submit(read, name))
            if len(pending) == readers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _adapted(base: Any, lora: LoRA) -> LoRALinear:
    layer: LoRALinear = nnx.eval_shape(
        lambda: LoRALinear(base, len(lora.down), nnx.Rngs(0), lora.alpha)
    )
    layer.base = base
    layer.lora_a.set_value(jnp.asarray(lora.down.T))
    layer.lora_b.set_value(jnp.asarray(lora.up.T))
    return layer


def fill(weights: Weights, eight_bit: bool, mesh: Mesh | None) -> None:
    """Gives each parameter of an abstract model its value. LoRA stays apart, in float32."""
    model, tensors = weights.model, weights.tensors
    slots = slots_of(model)

    def parameter_of(slot: Slot) -> Any:
        return slot.weight.kernel if slot.is_linear else slot.weight

    def read(name: str) -> np.ndarray:
        slot, dtype = slots[name], parameter_of(slots[name]).dtype
        if name not in tensors:
            return np.zeros(slot.model_shape, dtype)
        if eight_bit and slot.is_linear:
            # From the file's own values: rounding them first would move some to another level.
            dtype = jnp.float32
        return _read(slot, cast(name, tensors[name], dtype, weights.is_merged))

    # The largest go first: quantising one takes scratch space, and memory is then emptiest.
    names = sorted(slots, key=lambda name: -math.prod(slots[name].shape))
    readers = min(os.cpu_count() or 1, MOST_READERS // 2 if eight_bit else MOST_READERS)
    for name, value in zip(names, _read_ahead(read, names, readers), strict=True):
        slot = slots[name]
        if eight_bit and slot.is_linear:
            layer = QuantizedLinear(quantize(value), slot.weight, model.blocks[0].implementation)
            setattr(slot.owner, slot.attribute, layer)
        else:
            parameter_of(slot).set_value(jax.device_put(value) if mesh is None else value)
        if name in weights.loras:
            setattr(slot.owner, slot.attribute, _adapted(slot.weight, weights.loras[name]))
        if mesh is not None:
            # Axes are named by a layer's owner, which for the embedding's table is the model.
            owner, part = (
                (model, "emb") if slot.owner is model.emb else (slot.owner, slot.attribute)
            )
            sharding.place(owner, mesh, part)
        jax.block_until_ready(slot.weight)
    if replaced := tuple(sorted(name for name in weights.replaced if not is_state(name))):
        setattr(model, REPLACED, replaced)
