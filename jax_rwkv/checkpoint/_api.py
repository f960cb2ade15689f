"""`load` and `save`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_rwkv import Implementation
from jax_rwkv.checkpoint import _architecture, _files, _layouts, _official, _sources
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Tensors
from jax_rwkv.models import RWKV, Config


def abstract_model(config: Config, options: dict[str, Any]) -> RWKV:
    # After the first, blocks differ only in their initial values, so tracing two is enough.
    shallow = dataclasses.replace(config, num_layers=min(config.num_layers, 2))
    model: RWKV = nnx.eval_shape(lambda: RWKV(shallow, **options, rngs=nnx.Rngs(0)))
    model.config = config
    model.blocks.extend(nnx.clone(model.blocks[1]) for _ in range(2, config.num_layers))
    return model


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str], **options: Any) -> Iterator[tuple[RWKV, Tensors]]:
    """Gives an abstract model, and the tensors for it under their official names."""
    try:
        located = _sources.locate(source)
        if settings := located.companion("config.json"):
            _layouts.check_settings(settings)
        paths = located.weights()
        with _files.read_shards(paths, name_files=paths[0].name != Path(source).name) as stored:
            tensors = _layouts.to_official(stored)
            config = _architecture.infer_config(tensors)
            model = abstract_model(config, options)
            if f"blocks.0.att.{model.blocks[0].att._tuned_state_name}" in tensors:
                for block in model.blocks:
                    block.att._add_tuned_state()
            yield model, tensors
    except BadCheckpointError as error:
        raise ValueError(f"Cannot load {source}: {error}") from error.__cause__


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike = jnp.bfloat16,
    quantize: bool = False,
    *,
    param_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> RWKV:
    """Loads a checkpoint, inferring the version and every size from its tensors.

    No code in the file is ever run: of a pickle, only the tensors are built.

    Args:
      source: a .pth or .safetensors file, a folder, or a Hugging Face id: "owner/name" or
        "owner/name/file.pth". The layout may be the official one, transformers' or fla's.
      dtype: what the model computes in.
      quantize: hold the linear layers, head included, in 8 bits, and run them through `mm8`.
      param_dtype: what the parameters are converted to; by default `dtype`.
      implementation: passed to the ops.

    Raises:
      OSError: the file cannot be opened or fetched.
      ValueError: its content is damaged, unsafe or not a supported model.
    """
    param_dtype = dtype if param_dtype is None else param_dtype
    options = {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
    with _opened(source, **options) as (model, tensors):
        _official.fill(model, tensors, eight_bit=quantize)
    return model


def convert(source: str | os.PathLike[str], path: Path, dtype: DTypeLike | None) -> Config:
    """Writes `source` in the official layout. Without `dtype`, each tensor keeps its own."""
    with _opened(source) as (model, tensors):
        _files.write(_official.restate(model, tensors, dtype), path)
    return model.config


def save(model: RWKV, path: str | os.PathLike[str]) -> None:
    """Writes the parameters in their own dtype, with the official names and shapes.

    The suffix of `path`, .pth or .safetensors, picks the format. An existing file is replaced in
    one step, once the new one is complete, so a failure leaves it as it was. An 8-bit matrix is
    written as the values that it stands for, and LoRA adapters are merged into their matrices.
    """
    if not isinstance(model, RWKV):
        raise TypeError(f"save: model must be an RWKV; got {type(model).__name__}.")
    _files.write(_official.export(model), Path(path).expanduser())
