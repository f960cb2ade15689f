"""A model's version and sizes, from its tensors' official names and shapes."""

import re

from jax_rwkv.checkpoint._tensors import BadCheckpointError, Tensors, some
from jax_rwkv.models import Config
from jax_rwkv.nn.rwkv6 import NUM_SHIFTS

# The first version with a mark in block 0. Each has two, so that one missing tensor is named.
VERSION_MARKS = {
    7: ("r_k", "k_k"),
    6: ("time_maa_x", "time_maa_w1"),
    5: ("ln_x.weight", "time_faaaa"),
    4: ("time_first", "time_decay"),
}
# Each rank is the number of columns of a matrix in block 0.
RANKS = {
    6: {"decay_rank": "time_decay_w1", "mix_rank": "time_maa_w1"},
    7: {"decay_rank": "w1", "rate_rank": "a1", "gate_rank": "g1"},
}


def _version(tensors: Tensors) -> int:
    marked = (
        v for v, marks in VERSION_MARKS.items() for m in marks if f"blocks.0.att.{m}" in tensors
    )
    if (version := next(marked, None)) is None:
        raise BadCheckpointError(
            "its tensors are not those of RWKV-4, 5.2, 6 or 7 in a known layout; "
            f"it holds {some(tensors) or 'none'}."
        )
    decay = tensors.get("blocks.0.att.time_decay")
    if version == 5 and decay is not None and len(decay.shape) == 1:  # One decay per head.
        minor = 1 if "blocks.0.att.gate.weight" in tensors else 0
        raise BadCheckpointError(
            f"it is an RWKV-5.{minor} model; RWKV-4, 5.2, 6 and 7 are supported."
        )
    return version


def infer_config(tensors: Tensors) -> Config:
    def matrix_shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise BadCheckpointError(f"it lacks the tensor {name}.")
        shape = tensors[name].shape
        if len(shape) != 2 or 0 in shape:
            raise BadCheckpointError(f"{name} must be a matrix; got shape {shape}.")
        return shape

    version = _version(tensors)
    layers = {match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)\.", name))}
    vocab_size, width = matrix_shape("emb.weight")
    sizes = {"ffn_width": matrix_shape("blocks.0.ffn.key.weight")[0]}
    if version > 4:
        bonus = "blocks.0.att.r_k" if version == 7 else "blocks.0.att.time_faaaa"
        heads, sizes["head_size"] = matrix_shape(bonus)
        if heads * sizes["head_size"] != width:
            raise BadCheckpointError(
                f"emb.weight is {width} wide, but {bonus} has {heads} heads of "
                f"{sizes['head_size']}."
            )
    for size, name in RANKS.get(version, {}).items():
        sizes[size] = matrix_shape(f"blocks.0.att.{name}")[1]
    if version == 6:
        sizes["mix_rank"] = max(sizes["mix_rank"] // NUM_SHIFTS, 1)
    if version == 7 and (len(layers) > 1 or "blocks.0.att.v1" in tensors):
        sizes["value_rank"] = matrix_shape(f"blocks.{min(len(layers) - 1, 1)}.att.v1")[1]
    return Config(
        version=version, vocab_size=vocab_size, num_layers=len(layers), width=width, **sizes
    )
