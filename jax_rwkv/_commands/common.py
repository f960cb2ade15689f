"""Flags and output that the subcommands share."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jax_rwkv import tokenizer

TOKENIZER_OF_VOCAB_SIZE = {256: "bytes", 65536: "world"}


def number(kind: type, accept: Callable[[Any], bool], wanted: str) -> dict[str, Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if accept(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}; got {text!r}")

    return {"type": parse, "metavar": "N" if kind is int else "X"}


def _name(text: str) -> str:
    if not text:  # An unset shell variable, which Path would take for the current folder.
        raise argparse.ArgumentTypeError("must not be empty")
    return text


COUNT = number(int, lambda n: n > 0, "a positive integer")
SEED = number(int, lambda n: 0 <= n < 2**32, "in 0..2^32-1")
PATH = {"type": lambda text: Path(_name(text)).expanduser(), "metavar": "PATH"}
SOURCE = {"type": _name, "metavar": "SOURCE"}
SWITCH = {"action": "store_true"}
SOURCE_HELP = "a checkpoint file, a folder or a Hugging Face id"


def flag_adder(parser: argparse.ArgumentParser) -> Callable[..., None]:
    def add(flag: str, description: str, options: dict[str, Any], **more: Any) -> None:
        if "default" in more:
            description += " (default: %(default)s)"
        parser.add_argument(flag, help=description, **options, **more)

    return add


def add_model_flags(add: Callable[..., None], dtypes: list[str]) -> None:
    add("--tokenizer", "world, bytes or a tokenizer.json (default: the model's)", SOURCE)
    add("--quantize", "hold the large matrices in 8 bits", SWITCH)
    add("--dtype", "to compute in (default: bfloat16, but float32 on a CPU)", {"choices": dtypes})
    add(
        "--implementation",
        "of the ops (default: cuda where it can run, otherwise xla)",
        {"choices": ["cuda", "xla", "reference"]},
    )


def compute_dtype(args: argparse.Namespace) -> str:
    return args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")


def choose_tokenizer(named: str | None, source: str, vocab_size: int) -> tokenizer.Tokenizer:
    from jax_rwkv.checkpoint import locate

    name = (
        named
        or locate(source).companion("tokenizer.json")
        or TOKENIZER_OF_VOCAB_SIZE.get(vocab_size)
    )
    if name is None:
        raise ValueError(
            f"{source} has a vocabulary of {vocab_size:,} tokens, which is neither the bytes nor "
            "the World one. Pass its tokenizer.json as --tokenizer."
        )
    chosen = tokenizer.load(name)
    if chosen.vocab_size > vocab_size:
        raise ValueError(
            f"The tokenizer {name} has {chosen.vocab_size:,} tokens, but the model only "
            f"{vocab_size:,}. Pass the model's own as --tokenizer."
        )
    return chosen


def check_out(out: Path, overwrite: bool) -> None:
    from jax_rwkv.checkpoint import check_destination, free_name

    check_destination(out)
    if not overwrite and free_name(out) != out:
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def report(label: str, text: str) -> None:
    print(f"{label + ':':<16}{text}", flush=True)


def show(text: str) -> None:
    """Prints what a model wrote, which may hold any character, terminal escapes included."""
    safe = "".join("\ufffd" if _is_control(character) else character for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(safe.encode(encoding, errors="replace").decode(encoding), end="", flush=True)


def _is_control(character: str) -> bool:
    return character not in "\n\t" and (character < " " or "\x7f" <= character <= "\x9f")
