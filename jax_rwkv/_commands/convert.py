"""`jax-rwkv convert`."""

import argparse

from jax_rwkv._commands import common

SUMMARY = "Write any supported checkpoint as an official .pth or .safetensors file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    add("--out", "a .pth or .safetensors file", common.PATH, required=True)
    add("--overwrite", "allow --out to replace a file", common.SWITCH)
    dtypes = {"choices": ["bfloat16", "float16", "float32"]}
    add("--dtype", "to store (default: each tensor keeps its own)", dtypes)


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.checkpoint import convert

    common.check_out(args.out, args.overwrite)
    config = convert(args.model, args.out, args.dtype)
    common.report("model", f"RWKV-{config.version}, {config.num_layers} x {config.width}")
    common.report("saved", str(args.out))
    return 0
