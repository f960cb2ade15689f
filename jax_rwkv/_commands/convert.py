"""`jax-rwkv convert`."""

import argparse

from jax_rwkv._commands import common

SUMMARY = "Write any supported checkpoint, with its adapters, as .pth, .safetensors or .gguf."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    add("--out", "a .pth or .safetensors file, or .gguf for llama.cpp", common.PATH, required=True)
    add("--overwrite", "allow --out to replace a file", common.SWITCH)
    dtypes = {"choices": ["bfloat16", "float16", "float32"]}
    add("--dtype", "to store (default: each tensor's own, but float32 with a LoRA in it)", dtypes)
    common.add_source_flags(add)


def run(args: argparse.Namespace) -> int:
    from jax_rwkv import checkpoint

    checkpoint.check_destination(args.out, checkpoint.MODEL_SUFFIXES)
    common.check_free(args.out, args.overwrite)
    config = checkpoint.convert(
        args.model,
        args.out,
        args.dtype,
        adapter=args.adapter,
        lora_alpha=args.lora_alpha,
        revision=args.revision,
        tokenizer=args.tokenizer,
    )
    common.report("model", f"RWKV-{config.version}, {config.num_layers} x {config.width}")
    common.report("saved", str(args.out))
    return 0
