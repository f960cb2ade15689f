"""The safetensors format: a length, a JSON header, and the tensors' bytes.

Its library checks a file, but would keep all of one in memory, to read it and to write it.
"""

import contextlib
import functools
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import safetensors

from jax_rwkv.checkpoint import _limits
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Content, LazyTensor, copy_rows

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
CODES = {dtype: code for code, dtype in DTYPES.items()}
LENGTH = struct.Struct("<Q")


@contextlib.contextmanager
def read(path: Path) -> Iterator[Content]:
    with path.open("rb") as file:
        (length,) = LENGTH.unpack(file.read(LENGTH.size))
        _limits.check("the size of its header", length, _limits.TABLE_BYTES)
        try:
            safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise BadCheckpointError(
                f"it is truncated or damaged ({error!s:.200}). Download it again."
            ) from error
        header = _limits.parse_json(file.read(length), "header")
        notes, tensors = header.pop("__metadata__", None) or {}, {}
        _limits.check_names(header)
        for name, entry in header.items():
            if not isinstance(entry, dict):
                raise BadCheckpointError(f"its header's entry for {name} is damaged.")
            if (code := entry["dtype"]) not in list(DTYPES):
                raise BadCheckpointError(f"{name} must be one of {', '.join(DTYPES)}; got {code}.")
            shape, dtype = tuple(entry["shape"]), jnp.dtype(DTYPES[code])
            _limits.check("the number of a tensor's axes", len(shape), _limits.AXES)
            if 0 in shape:
                raise BadCheckpointError(f"{name} is empty: its shape is {shape}.")
            offset = LENGTH.size + length + entry["data_offsets"][0]
            read_rows = functools.partial(copy_rows, file, offset, shape, dtype, None)
            tensors[name] = LazyTensor(shape, dtype, read_rows)
        yield Content(tensors, notes)


def write(content: Content, path: Path) -> None:
    # With the widest first, each starts at a multiple of its element's size.
    tensors = sorted(content.tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **content.notes}}
    end = 0
    for name, tensor in tensors:
        span, end = [end, end + tensor.nbytes], end + tensor.nbytes
        code = CODES[tensor.dtype.name]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH.size)
    with path.open("wb") as file:
        file.write(LENGTH.pack(len(text)) + text)
        for _, tensor in tensors:
            file.write(tensor.read_bytes().data)
