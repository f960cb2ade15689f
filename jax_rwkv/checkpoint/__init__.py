"""RWKV's files, read and written without PyTorch. docs/models.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.checkpoint._architecture import abstract_model as abstract_model
from jax_rwkv.checkpoint._destination import (
    free_name as free_name,
    save_somewhere as save_somewhere,
)
from jax_rwkv.checkpoint._loading import load, load_tokenizer
from jax_rwkv.checkpoint._saving import (
    MODEL_SUFFIXES as MODEL_SUFFIXES,
    check_destination as check_destination,
    convert,
    save,
    save_adapter,
    write_arrays as write_arrays,
)
from jax_rwkv.checkpoint._slots import slots_of as slots_of
from jax_rwkv.checkpoint._sources import locate as locate

__all__ = ["convert", "load", "load_tokenizer", "save", "save_adapter"]
