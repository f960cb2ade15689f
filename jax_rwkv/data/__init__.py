"""Texts and chats of any size as batches of tokens. docs/data.md is the manual."""

from jax_rwkv.data._batch import Batch
from jax_rwkv.data._dataset import Dataset, LossOn as LossOn
from jax_rwkv.data._evaluation import count_bytes, whole_documents
from jax_rwkv.data._loader import Loader
from jax_rwkv.data._sources import (
    check_source as check_source,
    load,
    output_name as output_name,
    prepare,
    prepared_tokenizer as prepared_tokenizer,
)
from jax_rwkv.data._tokenize import format_1_checksum as format_1_checksum

__all__ = ["Batch", "Dataset", "Loader", "count_bytes", "load", "prepare", "whole_documents"]
