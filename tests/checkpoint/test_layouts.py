"""The reference models, rewritten as other projects' converters do, hold the same weights."""

import json
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checkpoint.helpers import tensors_of, with_hub_names, write
from jax_rwkv import checkpoint


def renamed(tensors, *replacements):
    for old, new in replacements:
        tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
    return tensors


def fork(tensors, prefix="model."):
    return renamed(tensors, (r"^emb\.", "embeddings."), ("^(?!head)", prefix))


def with_fla_outer_names(tensors):
    return renamed(
        fork(tensors),
        ("blocks", "layers"),
        ("ln_out", "norm"),
        ("^head", "lm_head"),
        (r"att\.(r|k|v|o|g)(eceptance|ey|alue|utput|ate)", r"att.\1_proj"),
        ("ln_x", "g_norm"),
    )


def later_fork(tensors):
    return renamed(
        with_fla_outer_names(tensors),
        ("embeddings", "embed_tokens"),
        (r"layers\.0\.ln0", "embedding_norm"),
        ("ln1", "input_layernorm"),
        ("ln2", "post_attention_layernorm"),
        (r"\.att\.", ".linear_attn."),
        (r"ffn\.key", "ffn.up_proj"),
        (r"ffn\.value", "ffn.down_proj"),
        ("ffn", "mlp"),
    )


def transformers(tensors):
    spelled = {"k": "key", "v": "value", "r": "receptance", "g": "gate"}
    return renamed(
        fork(tensors, "rwkv."),
        ("ln0", "pre_ln"),
        (r"\.att\.", ".attention."),
        (r"\.ffn\.", ".feed_forward."),
        ("time_mix_(.)$", lambda match: f"time_mix_{spelled[match[1]]}"),
    )


def fla_rwkv6(tensors):
    tensors = dict(tensors)
    for att in {name.removesuffix("time_maa_x") for name in tensors if "maa_x" in name}:
        down = dict(zip("wkvrg", np.split(tensors.pop(att + "time_maa_w1"), 5, 1), strict=True))
        up = dict(zip("wkvrg", tensors.pop(att + "time_maa_w2"), strict=True))
        own = {
            "x_proj.0.mu": tensors.pop(att + "time_maa_x").ravel(),
            "x_bias": np.stack([tensors.pop(f"{att}time_maa_{kind}").ravel() for kind in "rwkvg"]),
            "x_proj.0.linear.weight": np.concatenate([down[kind].T for kind in "rwkvg"]),
            "x_proj.2.weight": np.concatenate([up[kind].T for kind in "rwkvg"], 1),
            "w_proj.linear.lora.0.weight": tensors.pop(att + "time_decay_w1").T,
            "w_proj.linear.lora.2.weight": tensors.pop(att + "time_decay_w2").T,
            "w_proj.linear.lora.2.bias": tensors.pop(att + "time_decay").ravel(),
            "bonus": tensors.pop(att + "time_faaaa"),
        }
        tensors |= {att + name: x for name, x in own.items()}
    return renamed(
        with_fla_outer_names({name: x.squeeze() for name, x in tensors.items()}),
        (r"([rkvg]_proj|ffn\.key|ffn\.receptance)\.weight", r"\1.linear.weight"),
        ("time_maa_k", "key.mu"),
        ("time_maa_r", "receptance.mu"),
        ("ln0", "pre_norm"),
        ("ln1", "attn_norm"),
        ("ln2", "ffn_norm"),
        (r"\.att\.", ".attn."),
    )


def web_rwkv(tensors):
    """But for the rounding to float16."""
    marks = "w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2", "time_state"
    swapped = {n: x.mT if any(mark in n for mark in marks) else x for n, x in tensors.items()}
    return renamed(swapped, ("time_faaaa", "time_first"), ("time_maa", "time_mix"))


@pytest.mark.parametrize(
    ("name", "rewrite", "file"),
    [
        ("random-v7", with_hub_names, "model.safetensors"),
        ("random-v7", fork, "model.safetensors"),
        ("random-v7", lambda tensors: fork(tensors, "rwkv7."), "model.safetensors"),
        ("random-v7", later_fork, "model.safetensors"),
        ("tiny-v5.2", transformers, "pytorch_model.bin"),
        ("tiny-v6", transformers, "pytorch_model.bin"),
        ("tiny-v6", fla_rwkv6, "model.safetensors"),
        *((name, web_rwkv, "a.st") for name in ("random-v4", "tiny-v5.2", "tiny-v6", "random-v7")),
        ("random-v7", web_rwkv, "renamed.safetensors"),
        ("random-v7", dict, "official.st"),
        ("tiny-v6", dict, "official.st"),
    ],
)
def test_a_layout_holds_the_official_tensors(reference_dir, tmp_path, name, rewrite, file):
    official = tensors_of(reference_dir / "checkpoints" / f"{name}.pth")
    if "v4" not in name:
        heads, size = official[f"blocks.0.att.{'r_k' if 'v7' in name else 'time_faaaa'}"].shape
        states = [n.replace("ln_x.bias", "time_state") for n in official if "ln_x.bias" in n]
        rng = np.random.default_rng(0)
        official |= {name: rng.random((heads, size, size), np.float32) for name in states}
    write(rewrite(official), tmp_path / "source" / file)
    with warnings.catch_warnings(action="ignore"):
        checkpoint.convert(tmp_path / "source", tmp_path / "out.pth")
    converted = tensors_of(tmp_path / "out.pth")
    assert converted.keys() == official.keys()
    for key, tensor in official.items():
        np.testing.assert_array_equal(converted[key], tensor, key, strict=True)


def assert_official_logits(source, reference_dir):
    expected = np.load(reference_dir / "random-v7.npz")
    model = checkpoint.load(source, jnp.float32, implementation="reference")
    logits, _ = jax.jit(lambda model: model(expected["tokens"][None]))(model)
    np.testing.assert_allclose(logits[0], expected["logits"], atol=1e-4)


def test_the_hubs_sharded_folder_gives_the_official_logits(original, reference_dir, tmp_path):
    tensors = with_hub_names(tensors_of(original))
    weight_map = {name: f"model-0000{1 + ('.1.' in name)}.safetensors" for name in tensors}
    for shard in set(weight_map.values()):
        write({n: x for n, x in tensors.items() if weight_map[n] == shard}, tmp_path / shard)
    settings = {"model_type": "rwkv7", "norm_eps": 1e-5, "norm_bias": True, "head_dim": 32}
    (tmp_path / "config.json").write_text(
        json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n"
    )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_official_logits(tmp_path, reference_dir)
    assert checkpoint.load_tokenizer(tmp_path).encode("a") == [97]


def test_a_fork_with_ln0_folded_into_the_embedding(original, reference_dir, tmp_path):
    tensors = {name: np.float64(x) for name, x in tensors_of(original).items()}
    x, scale, bias = map(tensors.pop, ("emb.weight", "blocks.0.ln0.weight", "blocks.0.ln0.bias"))
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    folder = write(fork(tensors | {"emb.weight": x * scale + bias}), tmp_path / "a/b.pth").parent
    with pytest.raises(ValueError, match=r"lacks the tensor blocks\.0\.ln0"):
        checkpoint.load(folder)
    (folder / "config.json").write_text('{"embedding_layer_norm_fused": true}')
    model = checkpoint.load(folder, jnp.float32)
    with pytest.warns(UserWarning, match="has no ln0"):
        checkpoint.save(model, tmp_path / "saved.pth")
    assert_official_logits(tmp_path / "saved.pth", reference_dir)
    with pytest.raises(ValueError, match=r"llama\.cpp needs ln0"):
        checkpoint.save(model, tmp_path / "saved.gguf")


def test_two_models_in_one_file_are_refused(original, tmp_path):
    tensors = tensors_of(original)
    write(tensors | renamed(tensors, ("^", "ema.")), tmp_path / "both.pth")
    with pytest.raises(ValueError, match="twice, under different names"):
        checkpoint.load(tmp_path / "both.pth")
