"""`jax-rwkv prepare`."""

import argparse

from jax_rwkv import tokenizer
from jax_rwkv._commands import common

SUMMARY = "Tokenise texts or chats once, on all cores, into RWKV-LM's NAME.bin and NAME.idx."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    add("--data", "text, JSON or Parquet, a file or a folder", common.PATH, required=True)
    add("--tokenizer", "world, bytes or a tokenizer.json", common.SOURCE, default="world")
    add("--out", "writes NAME.bin and NAME.idx", common.PATH | {"metavar": "NAME"}, required=True)
    add("--overwrite", "allow --out to replace files", common.SWITCH)


def run(args: argparse.Namespace) -> int:
    from jax_rwkv import data

    chosen = tokenizer.load(args.tokenizer)
    dataset = data.prepare(args.data, chosen, args.out, overwrite=args.overwrite, progress=True)
    for line in dataset.describe_skipped():
        common.warn(line)
    common.report("data", dataset.describe())
    common.report("saved", f"{data.output_name(args.out)}.bin")
    return 0
