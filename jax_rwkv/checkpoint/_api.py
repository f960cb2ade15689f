"""`load` and `save`."""

import os
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_rwkv.checkpoint import _architecture, _files, _official
from jax_rwkv.checkpoint._tensors import BadCheckpointError
from jax_rwkv.models import RWKV
from jax_rwkv.ops._dispatch import Implementation


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike = jnp.bfloat16,
    *,
    param_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> RWKV:
    """Loads an official checkpoint, inferring every size from its tensors.

    No code in the file is ever run: a pickle that names anything but tensors is refused.

    Args:
      source: a .pth or .safetensors file.
      dtype: what the model computes in.
      param_dtype: what the parameters are converted to; by default `dtype`.
      implementation: passed to the WKV op.

    Raises:
      OSError: the file cannot be opened.
      ValueError: its content is damaged, unsafe or not a supported model.
    """
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"Cannot load {path}: there is no such file.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot load {path}: it is a folder. Name a file inside it.")
    try:
        with _files.read(path) as tensors:
            config = _architecture.infer_config(tensors)
            model: RWKV = nnx.eval_shape(
                lambda: RWKV(
                    config,
                    dtype=dtype,
                    param_dtype=dtype if param_dtype is None else param_dtype,
                    implementation=implementation,
                    rngs=nnx.Rngs(0),
                )
            )
            _official.fill(model, tensors)
    except BadCheckpointError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error.__cause__
    return model


def save(model: RWKV, path: str | os.PathLike[str]) -> None:
    """Writes the parameters in their own dtype, with the official names and shapes.

    The suffix of `path`, .pth or .safetensors, picks the format. An existing file is replaced in
    one step, once the new one is complete, so a failure leaves it as it was.
    """
    if not isinstance(model, RWKV):
        raise TypeError(f"save: model must be an RWKV; got {type(model).__name__}.")
    _files.write(_official.export(model), Path(path).expanduser())
