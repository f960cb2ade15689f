"""`save`, `save_adapter` and `convert`."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jax_rwkv.checkpoint import _adapters, _gguf, _notes, _pth, _safetensors
from jax_rwkv.checkpoint._gathering import write_once
from jax_rwkv.checkpoint._opening import Adapters, FoldedNorm, Weights, opened
from jax_rwkv.checkpoint._replacing import replacing, scratch_file
from jax_rwkv.checkpoint._rounding import cast
from jax_rwkv.checkpoint._slots import is_state
from jax_rwkv.checkpoint._sources import Location, Source, locate
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Content, LazyTensor, in_memory
from jax_rwkv.checkpoint._vocabulary import Choice, choose_tokenizer
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import float_dtype

WRITERS: dict[str, Callable[[Content, Path], None]] = {
    ".pth": _pth.write,
    ".safetensors": _safetensors.write,
}
GGUF = ".gguf"
MODEL_SUFFIXES = (*WRITERS, GGUF)


def _suffix(path: Path, allowed: Collection[str]) -> str:
    if (suffix := path.suffix.lower()) not in allowed and not path.is_dir():
        advice = " `jax-rwkv convert` makes a GGUF file of it." * (suffix == GGUF)
        *others, last = allowed
        raise ValueError(
            f"Cannot save to {path}: the name must end in {', '.join(others)} or {last}.{advice}"
        )
    return suffix


def check_destination(path: Path, suffixes: Collection[str] = tuple(WRITERS)) -> None:
    """Raises what a save would for a bad name or place, and leaves nothing behind."""
    _suffix(path, suffixes)
    with scratch_file(path):
        pass


def write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """Writes them as they are, straight into `path`."""
    tensors = {name: in_memory(array) for name, array in arrays.items()}
    WRITERS[_suffix(path, WRITERS)](Content(tensors, {}), path)


def _whole_model(weights: Weights, dtype: DTypeLike | None, check_values: bool) -> Content:
    tensors: dict[str, LazyTensor] = dict(weights.tensors)
    is_merged = weights.is_merged or bool(weights.loras)
    for name, lora in weights.loras.items():
        tensors[name] = lora.merged_into(tensors[name])
    if dtype is not None or check_values:
        for name, tensor in tensors.items():
            tensors[name] = cast(name, tensor, None if is_state(name) else dtype, is_merged)
    notes = {_notes.MERGED: is_merged, _notes.FOLDED: isinstance(weights.model.ln0, FoldedNorm)}
    return Content(tensors, _notes.stamped({name: _notes.YES for name in notes if notes[name]}))


def _write_model(
    content: Content, config: Config, path: Path, tokenizer: Choice, source: Source | None = None
) -> None:
    suffix = _suffix(path, MODEL_SUFFIXES)
    if tokenizer is not None and suffix != GGUF:
        raise ValueError(f"Cannot save to {path}: only a {GGUF} file holds a tokenizer.")
    with replacing(path) as scratch:
        if suffix == GGUF:
            _gguf.check_model(content, config, path)
            chosen = choose_tokenizer(tokenizer, config.vocab_size, source)
            _gguf.write(content.tensors, config, chosen, path, scratch)
        else:
            WRITERS[suffix](content, scratch)
    if any(map(is_state, content.tensors)):
        fate = "llama.cpp cannot hold" if suffix == GGUF else "other runtimes ignore"
        warnings.warn(
            f"{path} {'lacks the' if suffix == GGUF else 'holds a'} tuned state, which {fate} in a "
            "model's file. checkpoint.save_adapter and `jax-rwkv train --adapter-out` write it as "
            "a state file; what --tune lora learns goes to every runtime.",
            stacklevel=2,
        )
    if _notes.FOLDED in content.notes:
        warnings.warn(
            f"{path} has no ln0, since its source had folded that into the embedding. Other "
            "runtimes need it: start from the original model for them.",
            stacklevel=2,
        )


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, RWKV):
        raise TypeError(f"{function}: model must be an RWKV; got {type(model).__name__}.")


def save(
    model: RWKV,
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    tokenizer: Choice = None,
) -> None:
    """Writes the parameters with the official names and shapes, or for llama.cpp.

    An existing file is replaced in one step, once the new one is complete. An 8-bit matrix is
    written as the values that it stands for. A matrix with a LoRA is merged with it in float32.
    If the model is spread over processes, all must call this, and process 0 writes.

    Args:
      model: on any devices.
      path: its suffix, .pth, .safetensors or .gguf, picks the format.
      dtype: to store; by default each parameter's own.
      tokenizer: for a .gguf file; by default the one that has the model's vocabulary size.
    """
    _check_model("save", model)
    dtype = None if dtype is None else float_dtype(dtype, "save: dtype")
    path = Path(path).expanduser()

    def write(weights: Weights) -> None:
        try:
            content = _whole_model(weights, dtype, check_values=False)
            _write_model(content, model.config, path, tokenizer)
        except BadCheckpointError as error:
            raise ValueError(f"Cannot save to {path}: {error}") from None

    write_once(model, write)


def save_adapter(model: RWKV, path: str | os.PathLike[str]) -> None:
    """Writes only the model's LoRA factors and tuned state, in float32, with RWKV-PEFT's names.

    `path` ends in .pth or .safetensors. `load(source, adapter=path)` gives the model back.
    """
    _check_model("save_adapter", model)
    path = Path(path).expanduser()
    suffix = _suffix(path, WRITERS)

    def write(weights: Weights) -> None:
        replaced = {name: weights.tensors[name] for name in sorted(weights.replaced)}
        if not replaced and not weights.loras:
            raise ValueError(
                "save_adapter: the model has neither LoRA nor a tuned state. Add one with "
                "training.add_lora or add_tuned_state, or write the whole model with save."
            )
        with replacing(path) as scratch:
            WRITERS[suffix](_adapters.content_of(weights.loras, replaced), scratch)

    write_once(model, write)


def convert(
    source: Location,
    path: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    adapter: Adapters = None,
    lora_alpha: float | None = None,
    revision: str | None = None,
    tokenizer: Choice = None,
) -> Config:
    """As `load` and then `save`, but a tensor at a time, on no device, and in its own dtype."""
    dtype = None if dtype is None else float_dtype(dtype, "convert: dtype")
    path = Path(path).expanduser()
    check_destination(path, MODEL_SUFFIXES)
    located = locate(source, revision)
    with opened(located, adapter, lora_alpha) as weights:
        content = _whole_model(weights, dtype, check_values=True)
        _write_model(content, weights.model.config, path, tokenizer, located)
    return weights.model.config
