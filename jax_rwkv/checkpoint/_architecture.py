"""A model's version and sizes, from its tensors' official names and shapes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import nnx

from jax_rwkv.checkpoint import _limits
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Tensors, some
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn.rwkv6 import NUM_SHIFTS


class Signs(NamedTuple):
    """How a version shows in the tensors of a time mix."""

    marks: tuple[str, str]  # Two, so that one missing tensor is named.
    by_head: str | None = None  # One of shape [heads, head size].
    ranks: Mapping[str, tuple[str, int]] = {}  # A matrix, and how many ranks its columns make.
    flat: tuple[str, ...] = ()  # Vectors that are stored as [C]. The rest are [1, 1, C].


# The first with a mark in block 0 is the one.
VERSIONS = {
    7: Signs(
        marks=("r_k", "k_k"),
        by_head="r_k",
        ranks={
            "decay_rank": ("w1", 1),
            "rate_rank": ("a1", 1),
            "value_rank": ("v1", 1),
            "gate_rank": ("g1", 1),
        },
    ),
    6: Signs(
        marks=("time_maa_x", "time_maa_w1"),
        by_head="time_faaaa",
        ranks={"decay_rank": ("time_decay_w1", 1), "mix_rank": ("time_maa_w1", NUM_SHIFTS)},
    ),
    5: Signs(marks=("ln_x.weight", "time_faaaa"), by_head="time_faaaa"),
    4: Signs(marks=("time_first", "time_decay"), flat=("time_decay", "time_first")),
}
NEVER_USED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


def _unsupported_variant(tensors: Tensors) -> str | None:
    if any(name.startswith("blocks.0.qkv.") for name in tensors):
        return "RWKV-7b"
    if any(name.startswith("blocks.0.ffn.s_emb") for name in tensors):
        return "RWKV-7a (DeepEmbed)"
    own = {name.removeprefix("blocks.0.att."): tensor for name, tensor in tensors.items()}
    decay_by_head = "time_decay" in own and len(own["time_decay"].shape) == 1
    if decay_by_head and {"ln_x.weight", "time_mix_k"} <= own.keys():
        return "RWKV-5.1" if "gate.weight" in own else "RWKV-5.0"
    return None


def _version(tensors: Tensors) -> int:
    if variant := _unsupported_variant(tensors):
        raise BadCheckpointError(f"it is an {variant} model; RWKV-4, 5.2, 6 and 7 are supported.")
    for version, signs in VERSIONS.items():
        if any(f"blocks.0.att.{mark}" in tensors for mark in signs.marks):
            return version
    raise BadCheckpointError(
        "its tensors are not those of RWKV-4, 5.2, 6 or 7 in a known layout; "
        f"it holds {some(tensors) or 'none'}."
    )


def infer_config(tensors: Tensors) -> Config:
    def matrix_shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise BadCheckpointError(f"it lacks the tensor {name}.")
        if len(shape := tensors[name].shape) != 2:
            raise BadCheckpointError(f"{name} must be a matrix; got shape {shape}.")
        return shape

    version = _version(tensors)
    signs = VERSIONS[version]
    num_layers = len({match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)", name))})
    vocab_size, width = matrix_shape("emb.weight")
    _limits.check("its width", width, _limits.WIDTH)
    sizes = {"ffn_width": matrix_shape("blocks.0.ffn.key.weight")[0]}
    if signs.by_head:
        heads, sizes["head_size"] = matrix_shape(name := f"blocks.0.att.{signs.by_head}")
        if heads * sizes["head_size"] != width:
            raise BadCheckpointError(
                f"emb.weight is {width} wide, but {name} has {heads} heads of {sizes['head_size']}."
            )
    for size, (matrix, count) in signs.ranks.items():
        name = f"blocks.{min(num_layers - 1, 1)}.att.{matrix}"
        if name in tensors or name not in NEVER_USED:
            sizes[size] = max(matrix_shape(name)[1] // count, 1)
    return Config(
        version=version, vocab_size=vocab_size, num_layers=num_layers, width=width, **sizes
    )


def abstract_model(config: Config, options: dict[str, Any]) -> RWKV:
    # After the first, blocks differ only in their initial values, so tracing two is enough.
    shallow = dataclasses.replace(config, num_layers=min(config.num_layers, 2))
    model: RWKV = nnx.eval_shape(lambda: RWKV(shallow, **options, rngs=nnx.Rngs(0)))
    model.config = config
    model.blocks.extend(nnx.clone(model.blocks[1]) for _ in range(2, config.num_layers))
    return model
