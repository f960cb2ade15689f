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


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise BadCheckpointError(
            f"it is truncated or damaged ({error}). Download it again."
        ) from error


def _read_rows(path: Path, name: str, rows: slice) -> np.ndarray:
    # An open file is mapped, and all that was read from it stays resident until it is closed.
    with _open(path) as file:
        tensor = file.get_slice(name)
        if (code := tensor.get_dtype()) not in FLOAT_CODES:
            raise BadCheckpointError(f"{name} must be one of {', '.join(FLOAT_CODES)}; got {code}.")
        return np.asarray(file.get_tensor(name) if rows == slice(None) else tensor[rows])


@contextlib.contextmanager
def read(path: Path) -> Iterator[Tensors]:
    with _open(path) as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    yield {
        name: LazyTensor(shape, functools.partial(_read_rows, path, name))
        for name, shape in shapes.items()
    }


def write(tensors: Tensors, path: Path) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.ascontiguousarray(tensor.read()) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
