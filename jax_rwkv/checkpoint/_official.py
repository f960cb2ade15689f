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

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors, some
from jax_rwkv.models import RWKV

TRANSPOSE_STRIP = 64
NEVER_USED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


class _Slot(NamedTuple):
    """A parameter, with its name and shape in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    transposed: bool
    parameter: nnx.Variable[Any]


def _slots(model: RWKV) -> Iterator[_Slot]:
    flat_vectors = ["scale", "bias"]
    if model.config.version == 4:
        flat_vectors += ["time_decay", "time_first"]
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        *owner, leaf = map(str, path)
        shape = parameter.shape
        if owner == ["ln0"]:
            owner = ["blocks", "0", "ln0"]
        if leaf == "kernel":
            shape = shape[::-1]
        elif len(shape) == 1 and leaf not in flat_vectors:
            shape = (1, 1, *shape)
        official_leaf = "weight" if leaf in ("kernel", "scale", "embedding") else leaf
        yield _Slot(".".join([*owner, official_leaf]), shape, leaf == "kernel", parameter)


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
        own = slot.parameter.shape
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


def _read_parameter(slot: _Slot, tensor: LazyTensor, dtype: DTypeLike) -> np.ndarray:
    shape = slot.parameter.shape
    if len(shape) != 2:
        return _convert(slot.name, tensor.read(), dtype).reshape(shape)
    array = np.empty(shape, jnp.dtype(dtype))
    for rows, band in tensor.bands():
        band = _convert(slot.name, band, dtype)
        if slot.transposed:
            _transpose_into(array[:, rows], band)
        else:
            array[rows] = band
    return array


def fill(model: RWKV, tensors: Tensors) -> None:
    """Gives each parameter of an abstract model its value."""
    slots = list(_slots(model))
    _check_fit(slots, tensors, model.config.version)
    # A tensor is held twice on its way, so the largest go while memory is emptiest.
    for slot in sorted(slots, key=lambda slot: -math.prod(slot.shape)):
        dtype = slot.parameter.dtype
        if slot.name in tensors:
            value = jnp.asarray(_read_parameter(slot, tensors[slot.name], dtype))
        else:
            value = jnp.zeros(slot.parameter.shape, dtype)
        slot.parameter.set_value(jax.block_until_ready(value))


def restate(model: RWKV, tensors: Tensors, dtype: DTypeLike | None) -> Tensors:
    """Checks `tensors` against an abstract model, and gives them the official shapes."""

    def fetch(slot: _Slot, rows: slice) -> np.ndarray:
        stored = tensors[slot.name].read()
        return _convert(slot.name, stored, dtype or stored.dtype).reshape(slot.shape)[rows]

    slots = list(_slots(model))
    _check_fit(slots, tensors, model.config.version)
    return {
        slot.name: LazyTensor(slot.shape, functools.partial(fetch, slot))
        for slot in slots
        if slot.name in tensors
    }


def _fetch(slot: _Slot, rows: slice) -> np.ndarray:
    array = np.asarray(slot.parameter[...])
    if not slot.transposed:
        return array.reshape(slot.shape)[rows]
    result = np.empty(slot.shape, array.dtype)
    _transpose_into(result, array)
    return result[rows]


def export(model: RWKV) -> Tensors:
    return {
        slot.name: LazyTensor(slot.shape, functools.partial(_fetch, slot)) for slot in _slots(model)
    }
