"""Tokenizers, a model and a mesh that the tests of several packages use."""

import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh

from jax_rwkv import checkpoint, tokenizer
from jax_rwkv.models import RWKV, Config


def write_tokenizer_json(folder):
    """A byte-level BPE in GPT-2's alphabet, which asks for texts to be cut at 4 tokens."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, visible), *(chr(256 + n) for n in range(256 - len(visible)))]
    vocab = {piece: i for i, piece in enumerate(["<|endoftext|>", *alphabet, "ll", "llo"])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    content = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 0, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["l l", "ll o"]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(content))


@functools.cache
def world():
    pytest.importorskip("pyrwkv_tokenizer")
    return tokenizer.load("world")


def save_constant_model(path, vocab_size, ranking):
    """A model that likes the ids of `ranking` best, in that order, whatever it has read."""
    model = RWKV(Config(version=4, vocab_size=vocab_size, num_layers=1, width=4), rngs=nnx.Rngs(0))
    model.ln_out.scale[...] *= 0
    model.ln_out.bias[...] += 1
    liking = np.zeros((4, vocab_size), np.float32)
    liking[:, ranking] = np.arange(len(ranking), 0, -1)
    model.head.kernel[...] = 0 * model.head.kernel[...] + liking
    checkpoint.save(model, path)


def cube(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "fsdp", "model"), (kind,) * 3)
