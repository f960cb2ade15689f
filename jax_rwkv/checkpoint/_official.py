"""The official names and shapes, and how a model's parameters map to them."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_rwkv import quantize
from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors, some
from jax_rwkv.models import RWKV
from jax_rwkv.nn import LoRALinear, QuantizedLinear

TRANSPOSE_STRIP = 64
CPU_ALIGNMENT = 64
LINEAR_LAYERS = nnx.Linear, QuantizedLinear, LoRALinear
MOVED = {"ln0": "blocks.0.ln0"}
RENAMED = {"scale": "weight", "embedding": "weight"}
# Other vectors are stored as [1, 1, C].
NORM_VECTORS = ("scale", "bias")
RWKV4_FLAT_VECTORS = ("time_decay", "time_first")
NEVER_USED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


class _Slot(NamedTuple):
    """A weight: its name and shape in a checkpoint, and its place and shape in a model."""

    name: str
    shape: tuple[int, ...]
    owner: nnx.Module
    attribute: str
    model_shape: tuple[int, ...]

    @property
    def weight(self) -> Any:
        """A parameter, or a linear layer of any kind."""
        return getattr(self.owner, self.attribute)

    @property
    def is_linear(self) -> bool:
        return isinstance(self.weight, nnx.Module)


def _slots_under(owner: nnx.Module, prefix: str, version: int) -> Iterator[_Slot]:
    for attribute, child in sorted(vars(owner).items()):
        name = prefix + attribute
        if isinstance(child, LINEAR_LAYERS):
            sizes = child.in_features, child.out_features
            yield _Slot(f"{name}.weight", sizes[::-1], owner, attribute, sizes)
        elif isinstance(child, nnx.List):
            for index, item in enumerate(child):
                yield from _slots_under(item, f"{name}.{index}.", version)
        elif isinstance(child, nnx.Module):
            yield from _slots_under(child, f"{MOVED.get(name, name)}.", version)
        elif isinstance(child, nnx.Param):
            flat = attribute in NORM_VECTORS or (version == 4 and attribute in RWKV4_FLAT_VECTORS)
            shape = (1, 1, *child.shape) if len(child.shape) == 1 and not flat else child.shape
            name = prefix + RENAMED.get(attribute, attribute)
            yield _Slot(name, shape, owner, attribute, child.shape)


def _slots(model: RWKV) -> list[_Slot]:
    return list(_slots_under(model, "", model.config.version))


def _transpose_into(target: np.ndarray, matrix: np.ndarray) -> None:
    """In strips that stay in cache, this is several times faster than NumPy's own copy."""
    for start in range(0, len(matrix), TRANSPOSE_STRIP):
        strip = slice(start, start + TRANSPOSE_STRIP)
        target[:, strip] = matrix[strip].T


def _check_fit(slots: list[_Slot], tensors: Tensors, version: int) -> None:
    expected = {slot.name for slot in slots}
    if missing := expected - {*tensors, *NEVER_USED}:
        raise BadCheckpointError(f"it lacks the tensor {some(missing)}.")
    if unknown := set(tensors) - expected:
        raise BadCheckpointError(
            f"it holds {some(unknown)}, which RWKV-{version} does not have. Ignoring tensors could "
            "change the model's results, so it is not loaded."
        )
    for slot in slots:
        # Converters add or drop the leading ones of a [1, 1, C] vector.
        own = slot.model_shape
        accepted = (own, (1, 1, *own)) if len(own) == 1 else (slot.shape,)
        if slot.name in tensors and (shape := tensors[slot.name].shape) not in accepted:
            raise BadCheckpointError(
                f"{slot.name} must have shape {slot.shape} to match the other tensors; got {shape}."
            )


def _convert(name: str, stored: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if not jnp.issubdtype(stored.dtype, jnp.floating):
        raise BadCheckpointError(f"{name} must be floating-point; got {stored.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = stored.astype(jnp.dtype(dtype), copy=False)
        if np.isfinite(array).all():
            return array
        finite = np.isfinite(stored).all()
    raise BadCheckpointError(
        f"{name} overflows {array.dtype}." if finite else f"{name} holds NaN or infinity."
    )


def _aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Memory that JAX's CPU backend takes over as it is, without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CPU_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % CPU_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _read_parameter(slot: _Slot, tensor: LazyTensor, dtype: DTypeLike) -> np.ndarray:
    shape = slot.model_shape
    if len(shape) != 2:
        return _convert(slot.name, tensor.read(), dtype).reshape(shape)
    array = _aligned_array(shape, jnp.dtype(dtype))
    for rows, band in tensor.bands():
        band = _convert(slot.name, band, dtype)
        if slot.is_linear:
            _transpose_into(array[:, rows], band)
        else:
            array[rows] = band
    return array


def fill(model: RWKV, tensors: Tensors, eight_bit: bool) -> None:
    """Gives each parameter of an abstract model its value."""
    slots = _slots(model)
    _check_fit(slots, tensors, model.config.version)
    implementation = model.blocks[0].implementation
    # The largest go first: quantising one takes scratch space, and memory is then emptiest.
    for slot in sorted(slots, key=lambda slot: -math.prod(slot.shape)):
        if eight_bit and slot.is_linear:
            # From the file's own values: rounding them first would move some to another level.
            matrix = quantize(_read_parameter(slot, tensors[slot.name], jnp.float32))
            layer = QuantizedLinear(jax.block_until_ready(matrix), slot.weight, implementation)
            setattr(slot.owner, slot.attribute, layer)
            continue
        parameter = slot.weight.kernel if slot.is_linear else slot.weight
        if slot.name in tensors:
            value = jax.device_put(_read_parameter(slot, tensors[slot.name], parameter.dtype))
        else:
            value = jnp.zeros(slot.model_shape, parameter.dtype)
        parameter.set_value(jax.block_until_ready(value))


def restate(model: RWKV, tensors: Tensors, dtype: DTypeLike | None) -> Tensors:
    """Checks `tensors` against an abstract model, and gives them the official shapes."""

    def fetch(slot: _Slot, rows: slice) -> np.ndarray:
        stored = tensors[slot.name].read()
        return _convert(slot.name, stored, dtype or stored.dtype).reshape(slot.shape)[rows]

    slots = _slots(model)
    _check_fit(slots, tensors, model.config.version)
    return {
        slot.name: LazyTensor(slot.shape, functools.partial(fetch, slot))
        for slot in slots
        if slot.name in tensors
    }


def _fetch(slot: _Slot, rows: slice) -> np.ndarray:
    weight = slot.weight
    if not slot.is_linear:
        return np.asarray(weight[...]).reshape(slot.shape)[rows]
    plain = isinstance(weight, nnx.Linear)
    matrix = np.asarray(weight.kernel[...] if plain else weight.dense().astype(weight.param_dtype))
    result = np.empty(slot.shape, matrix.dtype)
    _transpose_into(result, matrix)
    return result[rows]


def export(model: RWKV) -> Tensors:
    return {
        slot.name: LazyTensor(slot.shape, functools.partial(_fetch, slot)) for slot in _slots(model)
    }
