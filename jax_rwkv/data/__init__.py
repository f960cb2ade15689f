"""Text files as batches of tokens. docs/training.md is the manual."""

from jax_rwkv.data._batch import Batch as Batch
from jax_rwkv.data._batches import PADDING as PADDING, Batches as Batches, hold_out as hold_out
from jax_rwkv.data._text import (
    Corpus as Corpus,
    read_corpus as read_corpus,
    read_standard_library as read_standard_library,
    tokenize as tokenize,
)
