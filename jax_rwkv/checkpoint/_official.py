"""The official names and shapes, and how a model's parameters map to them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors, some
from jax_rwkv.models import RWKV

TRANSPOSE_BAND = 64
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


def _transpose(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy. In bands that stay in cache, this is several times faster than NumPy's."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), TRANSPOSE_BAND):
        band = slice(start, start + TRANSPOSE_BAND)
        result[:, band] = matrix[band].T
    return result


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


def _read_parameter(slot: _Slot, tensor: LazyTensor) -> np.ndarray:
    stored, dtype = tensor.read(), slot.parameter.dtype
    if not jnp.issubdtype(stored.dtype, jnp.floating):
        raise BadCheckpointError(f"{slot.name} must be floating-point; got {stored.dtype}.")
    stored = _transpose(stored) if slot.transposed else stored.reshape(slot.parameter.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        array = stored.astype(dtype, order="C")
        if np.isfinite(array).all():
            return array
        problem = f"overflows {dtype}" if np.isfinite(stored).all() else "holds NaN or infinity"
    raise BadCheckpointError(f"{slot.name} {problem}.")


def fill(model: RWKV, tensors: Tensors) -> None:
    """Gives each parameter of an abstract model its value."""
    slots = list(_slots(model))
    _check_fit(slots, tensors, model.config.version)
    for slot in slots:
        if slot.name in tensors:
            value = jnp.asarray(_read_parameter(slot, tensors[slot.name]))
        else:
            value = jnp.zeros(slot.parameter.shape, slot.parameter.dtype)
        slot.parameter.set_value(value)


def _fetch(slot: _Slot) -> np.ndarray:
    array = np.asarray(slot.parameter[...])
    return _transpose(array) if slot.transposed else array.reshape(slot.shape)


def export(model: RWKV) -> Tensors:
    return {
        slot.name: LazyTensor(slot.shape, functools.partial(_fetch, slot)) for slot in _slots(model)
    }
