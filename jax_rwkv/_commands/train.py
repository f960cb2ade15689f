"""`jax-rwkv train`."""

import argparse
import contextlib
import dataclasses
import math
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_rwkv import tokenizer as tokenizers
from jax_rwkv._commands import _train_devices, common
from jax_rwkv._commands.common import COUNT, PATH, SEED, SOURCE, SWITCH, report, warn
from jax_rwkv.ops.wkv7.api import default_implementation
from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

if TYPE_CHECKING:
    from jax_rwkv.data import Batches, Corpus
    from jax_rwkv.models import RWKV

SUMMARY = "Train a new RWKV-7 or fine-tune any RWKV on text, save it and print a sample."
DEFAULT_OUT = Path("rwkv7.pth")
DEFAULT_SIZES = {"layers": 2, "width": 128, "head_size": 64}
DEFAULT_LORA_RANK = 16
WORLD_VOCAB_SIZE = 65536
RATE_TIMES_WIDTH = 0.5  # Gives about the official 6e-4 at width 768.
FULL_TUNING_RATE_FRACTION = 0.1
STATE_TUNING_RATE = 0.01
WARMUP_STEPS = 20
MOST_HELD_OUT_BATCHES = 32
PROMPT_TOKENS = 16
SAMPLE_TOKENS = 300
SAMPLE_TEMPERATURE = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    rate = common.number(float, lambda x: 0 < x < math.inf, "positive")
    fraction = common.number(float, lambda x: 0 <= x <= 0.5, "from 0 to 0.5")
    add("--data", "text or JSON Lines, a file or a folder (default: Python's library)", PATH)
    add("--from", f"{common.SOURCE_HELP} to fine-tune", SOURCE, dest="source")
    add("--tune", "what learns", {"choices": ["full", "lora", "state"]}, default="full")
    add("--lora-rank", f"with --tune lora (default: {DEFAULT_LORA_RANK})", COUNT)
    add("--out", f"a .pth or .safetensors file (default: {DEFAULT_OUT}, numbered if taken)", PATH)
    add("--overwrite", "allow --out to replace a file", SWITCH)
    add("--checkpoints", "a folder to keep the run in, and to resume it from", PATH)
    add("--checkpoint-every", "steps between checkpoints", COUNT, default=100)
    add("--held-out", "the fraction of the data that is only measured on", fraction, default=0.05)
    add("--held-out-every", "steps between measurements", COUNT, default=500)
    add("--steps", "optimiser steps", COUNT, default=350)
    add("--batch-size", "sequences per step", COUNT, default=8)
    add("--sequence-length", "tokens per sequence", COUNT, default=128)
    add("--learning-rate", "the peak (default: by --tune and the model's width)", rate)
    add("--layers", f"blocks of a new model (default: {DEFAULT_SIZES['layers']})", COUNT)
    add("--width", f"channels of a new model (default: {DEFAULT_SIZES['width']})", COUNT)
    add("--head-size", f"channels per head (default: {DEFAULT_SIZES['head_size']})", COUNT)
    add("--seed", "for the initial values, the batches and the sample", SEED, default=0)
    add("--remat", "save memory by computing each block twice", SWITCH)
    common.add_model_flags(add, ["bfloat16", "float32"])
    _train_devices.add_arguments(add)


def _given_sizes(args: argparse.Namespace) -> dict[str, int]:
    return {name: size for name in DEFAULT_SIZES if (size := getattr(args, name))}


def _check_flags(args: argparse.Namespace) -> None:
    if args.source and (given := _given_sizes(args)):
        flags = ", ".join("--" + name.replace("_", "-") for name in given)
        raise ValueError(f"The checkpoint of --from fixes the model's sizes; drop {flags}.")
    if args.tune != "full" and not args.source:
        raise ValueError(f"--tune {args.tune} needs a model to start from; pass --from.")
    if args.quantize and args.tune == "full":
        raise ValueError("8-bit weights cannot learn; --quantize needs --tune lora or state.")
    if args.lora_rank and args.tune != "lora":
        raise ValueError("--lora-rank needs --tune lora.")


def _choose_out(args: argparse.Namespace) -> Path:
    from jax_rwkv.checkpoint import free_name

    out: Path = args.out or (DEFAULT_OUT if args.overwrite else free_name(DEFAULT_OUT))
    if jax.process_index() == 0:  # No other saves.
        common.check_out(out, args.overwrite)
    return out


def _read_corpus(args: argparse.Namespace) -> "Corpus":
    from jax_rwkv.data import read_corpus, read_standard_library

    corpus = read_corpus(args.data) if args.data else read_standard_library()
    for reason in corpus.skipped[:5]:
        warn(f"skipped: {reason}.")
    if len(corpus.skipped) > 5:
        warn(f"skipped {len(corpus.skipped) - 5:,} more files that are not text.")
    return corpus


def _make_model(args: argparse.Namespace) -> tuple["RWKV", Tokenizer]:
    from flax import nnx

    from jax_rwkv.models import RWKV, Config

    dtype, implementation = common.compute_dtype(args), args.implementation
    if args.source:
        stored = "float32" if args.tune == "full" else dtype
        return common.load_model(args, args.source, param_dtype=stored)
    layers, width, head_size = (DEFAULT_SIZES | _given_sizes(args)).values()
    if width % head_size:
        raise ValueError(f"--width {width} must be a multiple of --head-size, {head_size}.")
    tokenizer = tokenizers.load(args.tokenizer or "bytes")
    vocab_size = WORLD_VOCAB_SIZE if args.tokenizer == "world" else tokenizer.vocab_size
    config = Config(
        version=7, vocab_size=vocab_size, num_layers=layers, width=width, head_size=head_size
    )
    rngs = nnx.Rngs(args.seed)
    return RWKV(config, dtype=dtype, implementation=implementation, rngs=rngs), tokenizer


def _tokenize(corpus: "Corpus", tokenizer: Tokenizer, args: argparse.Namespace) -> np.ndarray:
    from jax_rwkv.data import tokenize

    tokens, name = tokenize(corpus.documents, tokenizer), args.data or "Python's standard library"
    size = len(tokens) - 1  # The first token is no one's target.
    if size < args.sequence_length:
        raise ValueError(
            f"{name} has {size} tokens, fewer than one sequence of {args.sequence_length}. "
            "Give more text, or lower --sequence-length."
        )
    origin = f"{len(corpus.documents):,} document(s) from {corpus.num_files:,} file(s)"
    report("data", f"{name}, {size:,} tokens in {origin}")
    return tokens


def _split(
    tokens: np.ndarray, model: "RWKV", args: argparse.Namespace
) -> tuple["Batches", "Batches | None"]:
    from jax_rwkv.data import Batches, hold_out

    # A reset empties the state, so only a row's first document would start from a tuned one.
    shape = args.batch_size, args.sequence_length, model.blocks[0].att._tuned_state is None
    most = MOST_HELD_OUT_BATCHES * args.batch_size * args.sequence_length
    count = min(math.ceil(args.held_out * (len(tokens) - 1)), most, len(tokens) - 2)
    if not count:
        return Batches(tokens, *shape), None
    tokens, held_out = hold_out(tokens, count)
    report("held out", f"the last {len(held_out) - 1:,} tokens")
    return Batches(tokens, *shape), Batches(held_out, *shape)


def _add_trainable(model: "RWKV", args: argparse.Namespace) -> tuple[Any, float]:
    """Returns the filter for what learns, and its default learning rate."""
    from flax import nnx

    from jax_rwkv.training import add_lora, add_tuned_state

    rate = RATE_TIMES_WIDTH / model.config.width
    if args.tune == "lora":
        rank = args.lora_rank or DEFAULT_LORA_RANK
        return add_lora(model, rank, rngs=nnx.Rngs(args.seed)), rate
    if args.tune == "state":
        return add_tuned_state(model), STATE_TUNING_RATE
    return nnx.Param, rate * (FULL_TUNING_RATE_FRACTION if args.source else 1)


def _describe(model: "RWKV", trainable: Any, rate: float, args: argparse.Namespace) -> None:
    from flax import nnx

    config, dtype = model.config, common.compute_dtype(args)
    size = sum(parameter.size for parameter in jax.tree.leaves(nnx.state(model, trainable)))
    name = f"RWKV-{config.version}, {config.num_layers} x {config.width}"
    report("model", f"{name}, {size:,} parameters to train ({args.tune})")
    if args.tune != "full":
        report("frozen", f"the rest, {'rounded to 8 bits and ' * args.quantize}saved in {dtype}")
    report("device", f"{_train_devices.describe(args)}, computing in {dtype}")
    chosen, reason = default_implementation(config.head_size or 1, dtype)
    report("implementation", args.implementation or f"{chosen} ({reason})")
    report("training", f"{args.batch_size} x {args.sequence_length} tokens a step, rate {rate:.2g}")


def _settings(model: "RWKV", tokens: np.ndarray, rate: float, args: argparse.Namespace) -> Any:
    """What a resumed run must share with the one that was stopped."""
    from flax import nnx

    from jax_rwkv.training import fingerprint

    flags = "tune", "quantize", "steps", "batch_size", "sequence_length", "held_out", "seed"
    given = nnx.state(model, nnx.Not(nnx.LoRAParam))
    return {"--" + name.replace("_", "-"): getattr(args, name) for name in flags} | {
        "--lora-rank": args.lora_rank or DEFAULT_LORA_RANK,
        "--dtype": common.compute_dtype(args),
        "model": dataclasses.asdict(model.config),
        "--learning-rate": rate,
        "--data checksum": zlib.crc32(tokens.data),
        "--from checksum": fingerprint(given) if args.source else None,
    }


def _print_sample(
    model: "RWKV", tokenizer: Tokenizer, tokens: np.ndarray, args: argparse.Namespace
) -> None:
    from jax_rwkv.generation import Sampling, Session

    prompt = tokens[:PROMPT_TOKENS].tolist() if args.data else tokenizer.encode("\n\ndef ")
    unused = range(tokenizer.vocab_size, model.config.vocab_size)
    sampling = Sampling(temperature=SAMPLE_TEMPERATURE, stop_tokens=(), banned_tokens=unused)
    # A token at a time: the step compiles much faster than a sequence does.
    session = Session(model, seed=args.seed, prefill_size=1)
    (drawn,) = session.generate([prompt], SAMPLE_TOKENS, sampling)
    decode = tokenizer.decoder()
    pieces = (decode([t]) if t != END_OF_TEXT else "\n" for t in prompt + drawn)
    common.show("sample:\n" + "".join(pieces).strip("\n") + "\n")


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    _train_devices.connect(args)
    # All processes must come by the same lines: XLA pairs programs by a hash that includes them.
    with contextlib.ExitStack() as stack:
        if jax.process_index() != 0:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
        return _train(args)


def _train(args: argparse.Namespace) -> int:
    from jax_rwkv._commands._train_loop import run_steps
    from jax_rwkv.training import Checkpoints, Trainer, _processes, optimizer, schedule

    with _processes.all_or_none():
        devices = _train_devices.choose(args)
        out = _choose_out(args)
        corpus = _read_corpus(args)  # First, since a model can take minutes to fetch.
        model, tokenizer = _make_model(args)
        tokens = _tokenize(corpus, tokenizer, args)
        del corpus
        # A scan compiles sooner, but its copies would slow a GPU and undo what 8 bits save.
        model.scan_layers = not args.quantize and jax.default_backend() != "gpu"
        model.remat = args.remat
        trainable, default_rate = _add_trainable(model, args)
        rate = args.learning_rate or default_rate
        batches, held_out = _split(tokens, model, args)
        _describe(model, trainable, rate, args)

    if jax.process_count() > 1:
        _processes.check_same(_settings(model, tokens, rate, args) | _train_devices.settings(args))
    checkpoints = None
    if args.checkpoints:
        checkpoints = Checkpoints(args.checkpoints, _settings(model, tokens, rate, args))
    rates = schedule(rate, args.steps, min(WARMUP_STEPS, args.steps // 10))
    trainer = Trainer(model, optimizer(rates), trainable, devices)
    del model
    status, model = run_steps(trainer, batches, held_out, checkpoints, out, args)
    if status == 0 and jax.process_index() == 0:
        _print_sample(model, tokenizer, tokens, args)
    return status
