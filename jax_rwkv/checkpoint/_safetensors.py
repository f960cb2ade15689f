"""The safetensors format."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors

FLOAT_CODES = ("BF16", "F16", "F32", "F64")


def _read_tensor(file: Any, name: str) -> np.ndarray:
    code = file.get_slice(name).get_dtype()
    if code not in FLOAT_CODES:
        raise BadCheckpointError(f"{name} must be one of {', '.join(FLOAT_CODES)}; got {code}.")
    return np.asarray(file.get_tensor(name))


@contextlib.contextmanager
def read(path: Path) -> Iterator[Tensors]:
    try:
        opened: Any = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise BadCheckpointError(
            f"it is truncated or damaged ({error}). Download it again."
        ) from error
    with opened as file:
        names = file.keys()
        yield {
            name: LazyTensor(
                tuple(file.get_slice(name).get_shape()), functools.partial(_read_tensor, file, name)
            )
            for name in names
        }


def write(tensors: Tensors, path: Path) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.ascontiguousarray(tensor.read()) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
