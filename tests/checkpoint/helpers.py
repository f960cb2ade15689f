"""Reading and writing bare tensors, for tests that make files as other projects do."""

import functools
import json

import numpy as np
import safetensors.numpy

from jax_rwkv import checkpoint, tokenizer
from jax_rwkv.checkpoint import _files


def tensors_of(path):
    with _files.read(path) as (tensors, _):
        return {name: tensor.read() for name, tensor in tensors.items()}


def write(tensors, path):
    """As a .pth or .bin file, or else as safetensors, with none of this package's notes."""
    path.parent.mkdir(exist_ok=True)
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    if path.suffix in (".pth", ".bin"):
        checkpoint.write_arrays(tensors, path.with_suffix(".pth"))
        path.with_suffix(".pth").rename(path)
    else:
        safetensors.numpy.save_file(tensors, path)
    return path


def with_hub_names(tensors):
    return {("" if name == "head.weight" else "rwkv7.") + name: x for name, x in tensors.items()}


@functools.cache
def hub_tokenizer_json():
    """As the Hub's RWKV-7 folders have it."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible}
    letters |= {byte: chr(256 + n) for n, byte in enumerate(hidden)}
    names = ["".join(map(letters.get, piece)) for piece in tokenizer.load("world").pieces[1:]]
    names = ["<|endoftext|>", *names, *(f"\ue000{n}\ue001" for n in range(65530, 65536))]
    vocab = {name: token for token, name in enumerate(names)}
    assert (vocab["Ā"], vocab["ĊĊ"], vocab["Ġthe"]) == (1, 261, 22590)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    model = {"type": "WordPiece", "continuing_subword_prefix": "", "unk_token": names[0]}
    return json.dumps(
        {
            "added_tokens": [{"id": 0, "content": names[0], "special": True}],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": model | {"max_input_chars_per_word": 2**31 - 1, "vocab": vocab},
        }
    )


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
