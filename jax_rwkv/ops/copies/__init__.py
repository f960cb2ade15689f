"""Copies among many arrays in one launch. Only generation calls them."""

from jax_rwkv.ops.copies.cuda import (
    copy_slots as copy_slots,
    has_whole_words as has_whole_words,
    unstack as unstack,
)
