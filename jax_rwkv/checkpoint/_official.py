"""The official names and shapes, and how a model's parameters map to them."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors
from jax_rwkv.models import RWKV, Config

# The first of these found in block 0 tells the version.
VERSION_MARKS = {"r_k": "7", "time_maa_x": "6", "ln_x.weight": "5", "time_first": "4"}
TRANSPOSE_BAND = 64
NEVER_USED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


class _Slot(NamedTuple):
    """A parameter, with its name and shape in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    transposed: bool
    parameter: nnx.Variable[Any]


def _slots(model: RWKV) -> Iterator[_Slot]:
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        *owner, leaf = map(str, path)
        shape = parameter.shape
        if owner == ["ln0"]:
            owner = ["blocks", "0", "ln0"]
        if leaf == "kernel":
            shape = shape[::-1]
        elif len(shape) == 1 and leaf not in ("scale", "bias"):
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


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def _check_version(tensors: Tensors) -> None:
    found = [
        version for mark, version in VERSION_MARKS.items() if f"blocks.0.att.{mark}" in tensors
    ]
    if "blocks.0.att.k_k" in tensors or found[:1] == ["7"]:
        return
    if found:
        raise BadCheckpointError(f"it is an RWKV-{found[0]} model; only RWKV-7 is supported.")
    raise BadCheckpointError(
        "its tensors do not have the official RWKV names, such as blocks.0.att.r_k; "
        f"it holds {_some(tensors) or 'none'}."
    )


def infer_config(tensors: Tensors) -> Config:
    _check_version(tensors)

    def matrix_shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise BadCheckpointError(f"it lacks the tensor {name}.")
        shape = tensors[name].shape
        if len(shape) != 2 or 0 in shape:
            raise BadCheckpointError(f"{name} must be a matrix; got shape {shape}.")
        return shape

    layers = {match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)\.", name))}
    vocab_size, width = matrix_shape("emb.weight")
    heads, head_size = matrix_shape("blocks.0.att.r_k")
    if heads * head_size != width:
        raise BadCheckpointError(
            f"emb.weight is {width} wide, but blocks.0.att.r_k has {heads} heads of {head_size}."
        )
    v1 = "blocks.1.att.v1" if len(layers) > 1 else "blocks.0.att.v1"
    return Config(
        version=7,
        vocab_size=vocab_size,
        num_layers=len(layers),
        width=width,
        head_size=head_size,
        ffn_width=matrix_shape("blocks.0.ffn.key.weight")[0],
        decay_rank=matrix_shape("blocks.0.att.w1")[1],
        rate_rank=matrix_shape("blocks.0.att.a1")[1],
        value_rank=None if v1 in NEVER_USED and v1 not in tensors else matrix_shape(v1)[1],
        gate_rank=matrix_shape("blocks.0.att.g1")[1],
    )


def _check_fit(slots: list[_Slot], tensors: Tensors) -> None:
    expected = {slot.name for slot in slots}
    if missing := expected - {*tensors, *NEVER_USED}:
        raise BadCheckpointError(f"it lacks the tensor {_some(missing)}.")
    if unknown := set(tensors) - expected:
        raise BadCheckpointError(
            f"it holds {_some(unknown)}, which RWKV-7 does not have. Ignoring tensors could "
            "change the model's results, so it is not loaded."
        )
    for slot in slots:
        # Converters often drop the leading ones of a [1, 1, C] vector.
        accepted = (slot.shape, slot.shape[2:]) if len(slot.shape) == 3 else (slot.shape,)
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
    _check_fit(slots, tensors)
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
