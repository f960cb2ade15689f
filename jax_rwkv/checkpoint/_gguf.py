"""llama.cpp's format, names and shapes, for RWKV-7 and RWKV-6."""

import importlib.resources
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_rwkv._extras import import_optional
from jax_rwkv.checkpoint import _notes
from jax_rwkv.checkpoint._tensors import Content, LazyTensor, Tensors, in_memory
from jax_rwkv.models import Config
from jax_rwkv.ops.rwkv7_block import LAYER_NORM_EPSILON
from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

CONTEXT_LENGTH = 2**20  # A recurrence has no limit, but the key is required.
END_OF_TEXT_NAME = "<s>"
END_OF_TURN = b"\n\n"
TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
FLOAT32 = np.dtype(np.float32)
# Here and below, llama.cpp's name is the key, and the official one the value.
OUTER_NORMS = {"token_embd_norm": "blocks.0.ln0", "output_norm": "ln_out"}
OUTER_MATRICES = {"token_embd": "emb", "output": "head"}
BLOCK_NORMS = {"attn_norm": "ln1", "attn_norm_2": "ln2", "time_mix_ln": "att.ln_x"}
BLOCK_MATRICES = {
    **{f"time_mix_{x}": f"att.{x}" for x in ("receptance", "key", "value", "gate", "output")},
    **{f"channel_mix_{x}": f"ffn.{x}" for x in ("receptance", "key", "value")},
}


class Architecture(NamedTuple):
    name: str
    sizes: Mapping[str, str]  # The attribute of `Config` for each key.
    shifts: tuple[str, ...]  # Stacked as time_mix_lerp_fused.
    vectors: Mapping[str, str]  # Flattened.
    low_rank: Mapping[str, str]  # The last two axes are swapped.
    by_head: Mapping[str, str] = {}
    # What block 0 never uses must be there even so, shaped like another of its tensors.
    unused: Mapping[str, str] = {}
    head_size_step: int = 1  # Its CPU kernel writes past the end of a head of another size.


ARCHITECTURES = {
    7: Architecture(
        name="rwkv7",
        sizes={
            "attention.decay_lora_rank": "decay_rank",
            "attention.iclr_lora_rank": "rate_rank",
            "attention.value_residual_mix_lora_rank": "value_rank",
            "attention.gate_lora_rank": "gate_rank",
        },
        shifts=tuple(f"att.x_{kind}" for kind in "rwkvag"),
        vectors={
            **{f"time_mix_{x}": f"att.{x}" for x in ("w0", "a0", "v0", "k_k", "k_a", "r_k")},
            "channel_mix_lerp_k": "ffn.x_k",
        },
        low_rank={f"time_mix_{kind}{n}": f"att.{kind}{n}" for kind in "wavg" for n in "12"},
        unused={f"att.v{n}": f"att.a{n}" for n in "012"},
        head_size_step=32,
    ),
    6: Architecture(
        name="rwkv6",
        sizes={"time_mix_extra_dim": "mix_rank", "time_decay_extra_dim": "decay_rank"},
        shifts=tuple(f"att.time_maa_{kind}" for kind in "wkvrg"),
        vectors={
            "time_mix_lerp_x": "att.time_maa_x",
            "time_mix_decay": "att.time_decay",
            "channel_mix_lerp_k": "ffn.time_maa_k",
            "channel_mix_lerp_r": "ffn.time_maa_r",
        },
        low_rank={
            **{f"time_mix_w{n}": f"att.time_maa_w{n}" for n in "12"},
            **{f"time_mix_decay_w{n}": f"att.time_decay_w{n}" for n in "12"},
        },
        by_head={"time_mix_first": "att.time_faaaa"},
    ),
}


def check_model(content: Content, config: Config, path: Path) -> None:
    if config.version not in ARCHITECTURES:
        raise ValueError(
            f"Cannot save to {path}: llama.cpp runs RWKV-6 and 7, and this is RWKV-"
            f"{config.version}. Save it as .pth or .safetensors."
        )
    if (config.head_size or 0) % (step := ARCHITECTURES[config.version].head_size_step):
        raise ValueError(
            f"Cannot save to {path}: llama.cpp needs a head size that is a multiple of {step}, "
            f"best 64; this model's is {config.head_size}."
        )
    if _notes.FOLDED in content.notes:
        raise ValueError(
            f"Cannot save to {path}: llama.cpp needs ln0, which this model's source had folded "
            "into the embedding. Start from the original model."
        )


def _float32(tensor: LazyTensor) -> LazyTensor:
    """llama.cpp takes vectors in any other type for float32, or aborts."""
    return LazyTensor(tensor.shape, FLOAT32, lambda rows: tensor.read_rows(rows).astype(FLOAT32))


def _norms_and_matrices(
    tensors: Tensors, norms: Mapping[str, str], matrices: Mapping[str, str]
) -> Iterator[tuple[str, LazyTensor]]:
    for name, official in norms.items():
        for part in ("weight", "bias"):
            yield f"{name}.{part}", _float32(tensors[f"{official}.{part}"])
    for name, official in matrices.items():
        if matrix := tensors.get(f"{official}.weight"):
            yield f"{name}.weight", matrix if matrix.dtype.name in TYPE_NAMES else _float32(matrix)


def _block(tensors: Tensors, architecture: Architecture) -> Iterator[tuple[str, LazyTensor]]:
    yield from _norms_and_matrices(tensors, BLOCK_NORMS, BLOCK_MATRICES)
    shifts = np.stack([tensors[name].read() for name in architecture.shifts])
    yield "time_mix_lerp_fused.weight", _float32(in_memory(shifts))
    for name, official in architecture.vectors.items():
        yield f"{name}.weight", _float32(tensors[official].rearranged(np.ravel))
    for name, official in architecture.low_rank.items():
        yield f"{name}.weight", _float32(tensors[official].swapped())
    for name, official in architecture.by_head.items():
        yield f"{name}.weight", _float32(tensors[official])


def _renamed(tensors: Tensors, config: Config) -> Iterator[tuple[str, LazyTensor]]:
    architecture = ARCHITECTURES[config.version]
    yield from _norms_and_matrices(tensors, OUTER_NORMS, OUTER_MATRICES)
    for layer in range(config.num_layers):
        prefix = f"blocks.{layer}."
        own = {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}
        for name, like in architecture.unused.items() if layer == 0 else ():
            own[name] = in_memory(np.zeros(own[like].shape, FLOAT32))
        for name, tensor in _block(own, architecture):
            yield f"blk.{layer}.{name}", tensor


def _add_sizes(writer: Any, config: Config) -> None:
    architecture = ARCHITECTURES[config.version]
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_wkv_head_size(config.head_size)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(LAYER_NORM_EPSILON)
    for key, size in architecture.sizes.items():
        writer.add_uint32(f"{architecture.name}.{key}", getattr(config, size))


def chat_template() -> str:
    """Jinja that gives the text of `chat.prompt`."""
    return importlib.resources.files(__package__).joinpath("chat.jinja").read_text("utf-8")


def _add_tokenizer(gguf: Any, writer: Any, pieces: list[bytes], vocab_size: int) -> None:
    names = [repr(piece)[2:-1] or END_OF_TEXT_NAME for piece in pieces]
    kinds = [gguf.TokenType.NORMAL if piece else gguf.TokenType.CONTROL for piece in pieces]
    padding = range(len(pieces), vocab_size)
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list(names + [f"[PAD{token}]" for token in padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_bos_token_id(END_OF_TEXT)
    writer.add_eos_token_id(END_OF_TEXT)
    if END_OF_TURN in pieces:
        writer.add_eot_token_id(pieces.index(END_OF_TURN))
    writer.add_chat_template(chat_template())


def write(tensors: Tensors, config: Config, tokenizer: Tokenizer, path: Path, file: Path) -> None:
    """Writes `file`, which is to become `path`."""
    gguf = import_optional("gguf", "Writing GGUF")
    if tokenizer.pieces is None:
        raise ValueError(
            f"Cannot save to {path}: llama.cpp tokenises for RWKV by the longest match, so the "
            "tokenizer must be World's or bytes, not another tokenizer.json."
        )
    renamed = dict(_renamed(tensors, config))
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config.version].name)
    try:
        writer.add_name(path.stem.encode(errors="replace").decode())
        kind = TYPE_NAMES[renamed["blk.0.channel_mix_key.weight"].dtype.name]
        writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}"])
        _add_sizes(writer, config)
        _add_tokenizer(gguf, writer, list(tokenizer.pieces), config.vocab_size)
        for name, tensor in renamed.items():
            kind = gguf.GGMLQuantizationType[TYPE_NAMES[tensor.dtype.name]]
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in renamed.values():
            writer.write_tensor_data(tensor.read_bytes())
    finally:
        writer.close()
