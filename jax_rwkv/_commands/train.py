"""`jax-rwkv train`."""

import argparse
import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from jax_rwkv import chat
from jax_rwkv._commands import common
from jax_rwkv._commands.common import COUNT, PATH, SEED, SOURCE, SWITCH
from jax_rwkv.tokenizer import END_OF_TEXT

if TYPE_CHECKING:
    from jax_rwkv.training import Trained

SUMMARY = "Train a new RWKV-7 or fine-tune any RWKV on texts or chats, save it and print a sample."
POSITIVE = common.number(float, lambda x: 0 < x < math.inf, "positive")
FROM_ZERO = common.number(float, lambda x: 0 <= x < math.inf, "0 or more")
PROMPT_TOKENS = 16
SAMPLE_TOKENS = 300
SAMPLE_TEMPERATURE = 0.8


def _mesh(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(data|fsdp|model)=([1-9]\d*)\s*", part) for part in text.split(",")]
    sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(sizes) < len(pairs):
        raise argparse.ArgumentTypeError(f"must be like data=2,fsdp=2,model=2; got {text!r}")
    return sizes


def _add_data_flags(add: Callable[..., None]) -> None:
    fraction = common.number(float, lambda x: 0 <= x <= 0.5, "from 0 to 0.5")
    add("--data", "texts or chats: a file, a folder or NAME.bin (default: Python's library)", PATH)
    add(
        "--loss-on", "what is learned of a chat", {"choices": ["answers", "all"]}, default="answers"
    )
    add("--held-out", "the fraction of the data that is only measured on (default: 0.05)", fraction)
    add("--eval-data", "or other data to measure on, in whole documents", PATH)
    add("--held-out-every", "steps between measurements", COUNT, default=500)


def _add_model_flags(add: Callable[..., None]) -> None:
    add("--from", f"{common.SOURCE_HELP} to fine-tune", SOURCE, dest="source")
    add("--tune", "what learns", {"choices": ["full", "lora", "state"]}, default="full")
    add("--lora-rank", "with --tune lora (default: 16)", COUNT)
    add("--layers", "blocks of a new model (default: 2)", COUNT)
    add("--width", "channels of a new model (default: 128)", COUNT)
    add("--head-size", "channels per head (default: 64)", COUNT)
    common.add_model_flags(add, ["bfloat16", "float32"])


def _add_step_flags(add: Callable[..., None]) -> None:
    add("--steps", "optimiser steps (default: 350)", COUNT)
    add("--epochs", "or passes over the data", POSITIVE)
    add("--batch-size", "sequences per step", COUNT, default=8)
    add("--sequence-length", "tokens per sequence", COUNT, default=128)
    add("--learning-rate", "the peak (default: by --tune and the model's width)", POSITIVE)
    add("--weight-decay", "of AdamW", FROM_ZERO, default=0.1)
    add("--max-logit-penalty", "L2Wrap (default: 1e-4, or the resumed run's)", FROM_ZERO)
    add("--seed", "for the initial values, the batches and the sample", SEED, default=0)


def _add_file_flags(add: Callable[..., None]) -> None:
    add("--out", "a .pth or .safetensors file (default: rwkv7.pth, numbered if taken)", PATH)
    add("--adapter-out", "a file for the LoRA or the tuned state alone", PATH)
    add("--overwrite", "allow --out and --adapter-out to replace a file", SWITCH)
    add("--checkpoints", "a folder to keep the run in, and to resume it from", PATH)
    add("--checkpoint-every", "steps between checkpoints", COUNT, default=100)
    add("--extend", "let the run in --checkpoints go on to more steps than it planned", SWITCH)
    add("--log", "a folder for every step's figures, as JSON Lines and for TensorBoard", PATH)


def _add_device_flags(add: Callable[..., None]) -> None:
    index = common.number(int, lambda n: n >= 0, "an integer from 0")
    mesh = {"type": _mesh, "metavar": "SIZES"}
    add("--remat", "save memory by computing each block twice", SWITCH)
    add("--accumulate", "save memory by taking each batch in this many pieces", COUNT, default=1)
    add("--devices", "how many of each process's devices to use (default: all)", COUNT)
    add("--mesh", "such as data=2,fsdp=2,model=2 (default: data, over all devices)", mesh)
    add("--shard-parameters", "short for --mesh fsdp=N, over all devices", SWITCH)
    add("--distributed", "join the processes of a cluster that JAX can detect", SWITCH)
    add("--coordinator", "or join by hand: where process 0 listens", {"metavar": "HOST:PORT"})
    add("--processes", "with --coordinator: how many there are", COUNT)
    add("--process-id", "with --coordinator: which one this is, from 0", index)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    _add_data_flags(add)
    _add_model_flags(add)
    _add_step_flags(add)
    _add_file_flags(add)
    _add_device_flags(add)


def _print_sample(trained: "Trained", args: argparse.Namespace) -> None:
    from jax_rwkv.generation import Sampling, Session

    model, tokenizer, dataset = trained.model, trained.tokenizer, trained.dataset
    if jax.process_count() > 1:  # The others have left, so this needs a whole copy of its own.
        if not all(x.is_fully_replicated for x in jax.tree.leaves(model)):
            common.report("sample", "none of a model split over processes; use jax-rwkv generate")
            return
        model = jax.tree.map(lambda x: x.addressable_data(0), model)
    prompt = dataset.opening(PROMPT_TOKENS) if args.data else tokenizer.encode("\n\ndef ")
    is_chat = dataset.has_chats and prompt[0] != END_OF_TEXT
    unused = range(tokenizer.vocab_size, model.config.vocab_size)
    sampling = Sampling(temperature=SAMPLE_TEMPERATURE, banned_tokens=unused)
    # A token at a time: the step compiles much faster than a sequence does.
    session = Session(model, seed=args.seed, prefill_size=1)
    (drawn,) = session.generate([prompt], SAMPLE_TOKENS, sampling)
    decode = tokenizer.decoder()
    given, text = (decode([t for t in ids if t != END_OF_TEXT]) for ids in (prompt, drawn))
    for stop in chat.STOP if is_chat else ():
        text = text.partition(stop)[0]
    common.show("sample:\n" + (given + text).strip("\n") + "\n")


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.training import Job, Output, train

    job = Job(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Job)})
    trained = train(job, Output(lambda line: common.show(line + "\n"), common.warn))
    end = trained.outcome
    if end.problem:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            print(
                f"jax-rwkv train: stopped at step {end.step + 1}: {end.problem}.", file=sys.stderr
            )
        return 128 + end.signal if end.signal else 1
    if jax.process_index() == 0:
        _print_sample(trained, args)
    return 0
