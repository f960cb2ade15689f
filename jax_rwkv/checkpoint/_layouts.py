"""Other projects' names for a model's tensors, turned into the official ones."""

import json
import re
from pathlib import Path

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors
from jax_rwkv.ops.rwkv7_block import LAYER_NORM_EPSILON

# A layout is known by its name for the embedding. Its substitutions apply in order.
LAYOUTS: dict[str, list[tuple[str, str]]] = {
    "emb.weight": [],
    "rwkv.embeddings.weight": [  # transformers
        (r"^rwkv\.", ""),
        (r"^embeddings\.", "emb."),
        (r"\.pre_ln\.", ".ln0."),
        (r"\.attention\.", ".att."),
        (r"\.feed_forward\.", ".ffn."),
        (r"\.time_mix_(?=(?:key|value|receptance)$)(.).*", r".time_mix_\1"),
    ],
    "model.embeddings.weight": [  # fla
        (r"^model\.embeddings\.", "emb."),
        (r"^model\.norm\.", "ln_out."),
        (r"^model\.layers\.", "blocks."),
        (r"^lm_head\.", "head."),
        (r"\.pre_norm\.", ".ln0."),
        (r"\.attn_norm\.", ".ln1."),
        (r"\.ffn_norm\.", ".ln2."),
        (r"\.attn\.", ".att."),
        (r"\.g_norm\.", ".ln_x."),
        (r"\.r_proj\.", ".receptance."),
        (r"\.k_proj\.", ".key."),
        (r"\.v_proj\.", ".value."),
        (r"\.o_proj\.", ".output."),
        (r"\.([wavg])_lora\.lora\.0\.weight$", r".\g<1>1"),
        (r"\.([wavg])_lora\.lora\.2\.weight$", r".\g<1>2"),
        (r"\.([wavg])_lora\.lora\.2\.bias$", r".\g<1>0"),
    ],
}
FLA_TRANSPOSED = re.compile(r"_lora\.lora\.[02]\.weight$")
FLA_STACKED_SHIFTS = "rwkvag"
COMPILED_MODULE = "_orig_mod."  # torch.compile puts it wherever it wraps a module.
# What a config.json can change without changing any tensor.
FIXED_SETTINGS = {
    "layer_norm_epsilon": LAYER_NORM_EPSILON,
    "norm_eps": LAYER_NORM_EPSILON,
    "hidden_act": "sqrelu",
}


def _recognise(names: list[str]) -> tuple[str, list[tuple[str, str]]]:
    """The prefix that a trainer's wrappers gave to every name, and the layout's substitutions."""
    for embedding, substitutions in LAYOUTS.items():
        for name in names:
            prefix = name.removesuffix(embedding)
            if f".{name}".endswith(f".{embedding}") and all(n.startswith(prefix) for n in names):
                return prefix, substitutions
    return "", []


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape[::-1], lambda rows: tensor.read().T[rows])


def _row(tensor: LazyTensor, index: int) -> LazyTensor:
    return LazyTensor(tensor.shape[1:], lambda rows: tensor.read()[index][rows])


def to_official(tensors: Tensors) -> Tensors:
    names = [name.replace(COMPILED_MODULE, "") for name in tensors]
    prefix, substitutions = _recognise(names)
    official: dict[str, LazyTensor] = {}
    for stored_name, tensor in zip(names, tensors.values(), strict=True):
        name = stored_name.removeprefix(prefix)
        for pattern, replacement in substitutions:
            name = re.sub(pattern, replacement, name)
        parts = {name: _transposed(tensor) if FLA_TRANSPOSED.search(stored_name) else tensor}
        if name.endswith(".att.x_x") and tensor.shape[:1] == (len(FLA_STACKED_SHIFTS),):
            parts = {name[:-1] + kind: _row(tensor, i) for i, kind in enumerate(FLA_STACKED_SHIFTS)}
        if twice := parts.keys() & official.keys():
            raise BadCheckpointError(f"it holds {min(twice)} twice, under different names.")
        official |= parts
    return official


def check_settings(path: Path) -> None:
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadCheckpointError(f"its {path.name} is damaged ({error}).") from error
    for name, official in FIXED_SETTINGS.items():
        if settings.get(name, official) != official:
            raise BadCheckpointError(
                f"its {path.name} sets {name} to {settings[name]!r}; only the official "
                f"{official!r} is supported."
            )
