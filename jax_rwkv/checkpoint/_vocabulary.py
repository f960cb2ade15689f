"""Which tokenizer is a model's."""

import os

from jax_rwkv import tokenizer as tokenizers
from jax_rwkv.checkpoint._sources import Source
from jax_rwkv.tokenizer import Tokenizer

TOKENIZER_OF_VOCAB_SIZE = {256: "bytes", 65536: "world"}
Choice = Tokenizer | str | os.PathLike[str] | None


def choose_tokenizer(given: Choice, vocab_size: int, source: Source | None = None) -> Tokenizer:
    found = (
        given
        or (source and source.companion("tokenizer.json"))
        or TOKENIZER_OF_VOCAB_SIZE.get(vocab_size)
    )
    if found is None:
        raise ValueError(
            f"{source.label if source else 'The model'} has a vocabulary of {vocab_size:,} tokens, "
            "which is neither the bytes nor the World one. Pass its tokenizer.json as --tokenizer "
            "or tokenizer=."
        )
    chosen = found if isinstance(found, Tokenizer) else tokenizers.load(found)
    if chosen.vocab_size > vocab_size:
        raise ValueError(
            f"The tokenizer {'given' if chosen is found else found} has {chosen.vocab_size:,} "
            f"tokens, but the model only {vocab_size:,}. Pass the model's own as --tokenizer or "
            "tokenizer=."
        )
    return chosen
