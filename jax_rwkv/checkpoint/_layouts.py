"""Other projects' names and axes for a model's or an adapter's tensors, made the official ones."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors
from jax_rwkv.ops.rwkv7_block import HEAD_NORM_EPSILON, LAYER_NORM_EPSILON

Rearrange = Callable[[str, LazyTensor], Tensors]
WEB_RWKV_SUFFIXES = (".st", ".state")
# What a config.json can set, and the official models do not vary.
FIXED_SETTINGS = {
    "layer_norm_epsilon": LAYER_NORM_EPSILON,
    "norm_eps": LAYER_NORM_EPSILON,
    "group_norm_epsilon": HEAD_NORM_EPSILON,
    "head_size_divisor": 8,
    "hidden_act": "sqrelu",
    "expand_k": 1,
    "expand_v": 1,
}


class Layout(NamedTuple):
    """Every layout that is `found` applies, in the table's order. Patterns are regular expressions.

    Attributes:
      found: a pattern that some name matches, or a test of the tensors and the file's suffix.
      renamed: replacements, in order.
      swapped: the new names of the tensors whose last two axes are exchanged.
      rearranged: by new name, what else becomes of a tensor.
    """

    found: str | Callable[[Tensors, str], bool]
    renamed: Mapping[str, str]
    swapped: str | None = None
    rearranged: Mapping[str, Rearrange] = {}


def _unstack(kinds: str) -> Rearrange:
    """Makes a tensor of each row, whose name ends in its kind."""

    def unstack(name: str, tensor: LazyTensor) -> Tensors:
        if tensor.shape[:1] != (len(kinds),) or len(tensor.shape) < 2:
            raise BadCheckpointError(f"{name} must have {len(kinds)} rows; got {tensor.shape}.")
        rows = (tensor.rearranged(operator.itemgetter(row)) for row in range(len(kinds)))
        return {name + kind: row for kind, row in zip(kinds, rows, strict=True)}

    return unstack


def _reorder_fla_mixes(name: str, tensor: LazyTensor) -> Tensors:
    """Both factors are [5 * rank, C] here, in the order r, w, k, v, g."""
    if len(tensor.shape) != 2 or tensor.shape[0] % 5:
        raise BadCheckpointError(f"{name} must be five matrices in one; got {tensor.shape}.")

    def reorder(matrix: np.ndarray) -> np.ndarray:
        r, w, k, v, g = np.split(matrix, 5)
        mixes = [w, k, v, r, g]
        return np.concatenate(mixes).T if name.endswith("1") else np.stack(mixes)

    return {name: tensor.rearranged(reorder)}


def _from_web_rwkv(tensors: Tensors, suffix: str) -> bool:
    """Goes by the suffix only where the tensors do not tell, as those of a state do not."""
    own = {name.partition(".att.")[2]: tensor.shape for name, tensor in tensors.items()}
    if "time_mix_w1" in own or "key.lora.0" in own or {"time_first", "ln_x.weight"} <= own.keys():
        return True
    if "time_maa_w1" in own or "time_faaaa" in own:
        return False
    width = own.get("k_k", ())[-1:]
    for shape in (own[name] for name in ("w1", "a1", "g1") if name in own and width):
        if shape[:1] != shape[1:]:
            return shape[1:] == width
    return suffix.lower() in WEB_RWKV_SUFFIXES


LAYOUTS = {
    # Trainers' wrappers, peft's, and the Hub's "rwkv7.", "rwkv." or "model.".
    "prefixes": Layout(
        found="",
        renamed={
            r"_orig_mod\.": "",  # torch.compile puts it wherever it wraps a module.
            r"^(.*\.)?(blocks|layers)\.(?=\d+\.)": "blocks.",
            r"^(?!blocks\.).*\.(?=(emb\w*|ln_out|norm|head|lm_head)\.)": "",
            r"^(embeddings|embed_tokens)\.": "emb.",
        },
    ),
    "peft": Layout(
        found=r"\.lora_[AB]\.",
        renamed={r"\.(lora_[AB])(\.\w+)?\.weight$": r".\1", r"\.base_layer\.": "."},
    ),
    "transformers' RWKV-4, v5-Eagle and v6-Finch": Layout(
        found=r"\.(attention|feed_forward)\.",
        renamed={
            r"\.pre_ln\.": ".ln0.",
            r"\.attention\.": ".att.",
            r"\.feed_forward\.": ".ffn.",
            r"\.time_mix_(?=(?:key|value|receptance|gate)$)(.).*": r".time_mix_\1",
        },
    ),
    "fla's RWKV-7": Layout(
        found=r"\.attn\.(k_k|._lora\.)",
        renamed={
            r"\.([wavg])_lora\.lora\.0\.weight$": r".\g<1>1",
            r"\.([wavg])_lora\.lora\.2\.weight$": r".\g<1>2",
            r"\.([wavg])_lora\.lora\.2\.bias$": r".\g<1>0",
            r"\.x_x$": ".x_",
        },
        swapped=r"\.[wavg][12]$",
        rearranged={r"\.x_$": _unstack("rwkvag")},
    ),
    "fla's RWKV-6": Layout(
        found=r"\.linear\.",
        renamed={
            r"\.x_proj\.0\.mu$": ".time_maa_x",
            r"\.x_bias$": ".time_maa_",
            r"\.x_proj\.0\.linear\.weight$": ".time_maa_w1",
            r"\.x_proj\.2\.weight$": ".time_maa_w2",
            r"\.w_proj\.linear\.lora\.0\.weight$": ".time_decay_w1",
            r"\.w_proj\.linear\.lora\.2\.weight$": ".time_decay_w2",
            r"\.w_proj\.linear\.lora\.2\.bias$": ".time_decay",
            r"\.bonus$": ".time_faaaa",
            r"\.ffn\.(.)\w+\.mu$": r".ffn.time_maa_\1",
            r"\.linear\.": ".",
        },
        swapped=r"\.(time_decay_w[12]|time_maa_w2)$",
        rearranged={r"\.time_maa_$": _unstack("rwkvg"), r"\.time_maa_w[12]$": _reorder_fla_mixes},
    ),
    "fla, and later versions of the Hub's fork": Layout(
        found=r"\.(attn|linear_attn|mlp)\.|^lm_head\.",
        renamed={
            r"^norm\.": "ln_out.",
            r"^lm_head\.": "head.",
            r"^embedding_norm\.": "blocks.0.ln0.",
            r"\.pre_norm\.": ".ln0.",
            r"\.(attn_norm|input_layernorm)\.": ".ln1.",
            r"\.(ffn_norm|post_attention_layernorm)\.": ".ln2.",
            r"\.(attn|linear_attn)\.": ".att.",
            r"\.mlp\.": ".ffn.",
            r"\.g_norm\.": ".ln_x.",
            r"\.r_proj\.": ".receptance.",
            r"\.k_proj\.": ".key.",
            r"\.v_proj\.": ".value.",
            r"\.g_proj\.": ".gate.",
            r"\.o_proj\.": ".output.",
            r"\.up_proj\.": ".key.",
            r"\.down_proj\.": ".value.",
        },
    ),
    "web-rwkv": Layout(
        found=_from_web_rwkv,
        renamed={r"\.lora\.0$": ".lora_A", r"\.lora\.1$": ".lora_B"},
        swapped=r"([wavg][12]|time_state|lora_A)$",
    ),
    "web-rwkv's RWKV-6": Layout(found=r"\.time_mix_w1$", renamed={r"\.time_mix_": ".time_maa_"}),
    "web-rwkv's RWKV-5 and 6": Layout(
        found=lambda tensors, _: "blocks.0.att.ln_x.weight" in tensors,
        renamed={r"\.time_first$": ".time_faaaa"},
    ),
    "an RWKV-7 state as jax_rwkv 0.1.0 saved it": Layout(
        found=lambda tensors, _: "blocks.0.att.r_k" in tensors,
        renamed={},
        rearranged={
            r"\.tuned_state$": lambda name, state: {name.replace("tuned", "time"): state.swapped()}
        },
    ),
}


def _apply(layout: Layout, tensors: Tensors) -> Tensors:
    renamed = [functools.partial(re.compile(old).sub, new) for old, new in layout.renamed.items()]
    result: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        for rename in renamed:
            name = rename(name)
        if layout.swapped and re.search(layout.swapped, name):
            tensor = tensor.swapped()
        parts: Tensors = {name: tensor}
        for pattern, rearrange in layout.rearranged.items():
            if re.search(pattern, name):
                parts = rearrange(name, tensor)
        if twice := [part for part in parts if part in result]:
            raise BadCheckpointError(f"it holds {twice[0]} twice, under different names.")
        result |= parts
    return result


def to_official(tensors: Tensors, suffix: str) -> Tensors:
    for layout in LAYOUTS.values():
        if callable(layout.found):
            found = layout.found(tensors, suffix)
        else:
            found = any(map(re.compile(layout.found).search, tensors))
        if found:
            tensors = _apply(layout, tensors)
    return tensors


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, official in FIXED_SETTINGS.items():
        if settings.get(name, official) != official:
            raise BadCheckpointError(
                f"its config.json sets {name} to {settings[name]!s:.40}; only the official "
                f"{official} is supported."
            )
