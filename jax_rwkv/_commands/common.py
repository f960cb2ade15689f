"""Flags and output that the subcommands share."""

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jax_rwkv.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_rwkv.models import RWKV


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
NAME = {"type": _name, "metavar": "NAME"}
SWITCH = {"action": "store_true"}
SOURCE_HELP = "a checkpoint file, a folder or a Hugging Face id"


def flag_adder(parser: argparse.ArgumentParser) -> Callable[..., None]:
    def add(flag: str, description: str, options: dict[str, Any], **more: Any) -> None:
        if "default" in more:
            description += " (default: %(default)s)"
        parser.add_argument(flag, help=description, **options, **more)

    return add


def add_source_flags(add: Callable[..., None]) -> None:
    alpha = number(float, lambda x: 0 < x < math.inf, "positive")
    add("--revision", "a branch, tag or commit of the model on Hugging Face", NAME)
    add("--adapter", "a tuned state or a LoRA to apply; may be repeated", SOURCE, action="append")
    add("--lora-alpha", "scales a LoRA by this over its rank (default: as recorded)", alpha)
    add("--tokenizer", "world, bytes or a tokenizer.json (default: the model's)", SOURCE)


def add_model_flags(add: Callable[..., None], dtypes: list[str]) -> None:
    """What `load_model` reads, but for --model."""
    add_source_flags(add)
    add("--quantize", "hold the large matrices in 8 bits", SWITCH)
    add("--dtype", "to compute in (default: bfloat16, but float32 on a CPU)", {"choices": dtypes})
    add(
        "--implementation",
        "of the ops (default: cuda where it can run, otherwise xla)",
        {"choices": ["cuda", "xla", "reference"]},
    )


def compute_dtype(args: argparse.Namespace) -> str:
    return args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")


def load_model(
    args: argparse.Namespace, source: str | None = None, **overrides: Any
) -> tuple["RWKV", Tokenizer]:
    """The model at `source`, by default --model. `overrides` go to `checkpoint.load`."""
    from jax_rwkv import checkpoint

    located = checkpoint.locate(source or args.model, args.revision)
    tokenizer = checkpoint.load_tokenizer(located, tokenizer=args.tokenizer)
    flags = "quantize", "implementation", "adapter", "lora_alpha"
    options: dict[str, Any] = {name: getattr(args, name) for name in flags}
    options["dtype"] = compute_dtype(args)
    return checkpoint.load(located, **options | overrides), tokenizer


def check_free(out: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(out):
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")


def warn(message: str) -> None:
    print(f"warning: {_printable(message)}", file=sys.stderr, flush=True)


def report(label: str, text: str) -> None:
    show(f"{label + ':':<16}{text}\n")


def show(text: str) -> None:
    """Prints what a model or a user wrote, which may hold any character."""
    encoding = sys.stdout.encoding or "utf-8"
    print(_printable(text).encode(encoding, errors="replace").decode(encoding), end="", flush=True)


def _printable(text: str) -> str:
    """Without the control characters, by which text could drive a terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
