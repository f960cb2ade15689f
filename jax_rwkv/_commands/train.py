"""`jax-rwkv train`."""

import argparse
import contextlib
import math
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jax_rwkv._commands import common
from jax_rwkv._commands.common import COUNT, PATH, SEED, SWITCH, report, warn
from jax_rwkv.ops.wkv7.api import default_implementation

if TYPE_CHECKING:
    from jax_rwkv.models import RWKV
    from jax_rwkv.training._trainer import Trainer

SUMMARY = "Train a byte-level RWKV-7 model on text, save it and print a sample."
DEFAULT_OUT = Path("rwkv7.pth")
DEFAULT_SIZES = {"layers": 2, "width": 128, "head_size": 64}
RATE_TIMES_WIDTH = 0.5  # Gives about the official 6e-4 at width 768.
FINE_TUNING_RATE_FRACTION = 0.1
WARMUP_STEPS = 20
PROMPT_CHARACTERS = 16
SAMPLE_TOKENS = 300
SAMPLE_TEMPERATURE = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    rate = common.number(float, lambda x: 0 < x < math.inf, "positive")
    add("--data", "a text file or a folder of them (default: Python's standard library)", PATH)
    add("--from", "a byte-level checkpoint to start from", PATH, dest="source")
    add("--out", f"a .pth or .safetensors file (default: {DEFAULT_OUT}, numbered if taken)", PATH)
    add("--overwrite", "allow --out to replace a file", SWITCH)
    add("--steps", "optimiser steps", COUNT, default=350)
    add("--batch-size", "sequences per step", COUNT, default=8)
    add("--sequence-length", "tokens per sequence", COUNT, default=128)
    add("--learning-rate", "the peak (default: 0.5 / width; a tenth of that with --from)", rate)
    add("--layers", f"blocks of a new model (default: {DEFAULT_SIZES['layers']})", COUNT)
    add("--width", f"channels of a new model (default: {DEFAULT_SIZES['width']})", COUNT)
    add("--head-size", f"channels per head (default: {DEFAULT_SIZES['head_size']})", COUNT)
    add("--seed", "for the initial values, the batches and the sample", SEED, default=0)
    add(
        "--dtype",
        "to compute in; parameters are float32 (default: bfloat16, but float32 on a CPU)",
        {"choices": ["bfloat16", "float32"]},
    )
    add(
        "--implementation",
        "of the WKV op (default: cuda where it can run, otherwise xla)",
        {"choices": ["cuda", "xla", "reference"]},
    )


def _choose_out(args: argparse.Namespace) -> Path:
    from jax_rwkv.checkpoint._destination import free_name

    out: Path = args.out or (DEFAULT_OUT if args.overwrite else free_name(DEFAULT_OUT))
    common.check_out(out, args.overwrite)
    return out


def _read_tokens(args: argparse.Namespace) -> np.ndarray:
    from jax_rwkv.training._text import read_corpus, read_standard_library

    corpus = read_corpus(args.data) if args.data else read_standard_library()
    name = args.data or "Python's standard library"
    for reason in corpus.skipped[:5]:
        warn(f"skipped: {reason}.")
    if len(corpus.skipped) > 5:
        warn(f"skipped {len(corpus.skipped) - 5:,} more files that are not text.")
    size = len(corpus.tokens) - 1  # The first token is no one's target.
    if size < args.sequence_length:
        raise ValueError(
            f"{name} has {size} bytes of text, fewer than one sequence of {args.sequence_length}. "
            "Give more text, or lower --sequence-length."
        )
    report("data", f"{name}, {size:,} tokens from {corpus.num_files:,} file(s)")
    return corpus.tokens


def _make_model(args: argparse.Namespace, dtype: str) -> "RWKV":
    from flax import nnx

    from jax_rwkv.checkpoint import load
    from jax_rwkv.models import RWKV, Config
    from jax_rwkv.training._text import BYTE_VOCAB_SIZE

    given = {name: size for name in DEFAULT_SIZES if (size := getattr(args, name))}
    if args.source:
        if given:
            flags = ", ".join("--" + name.replace("_", "-") for name in given)
            raise ValueError(f"The checkpoint of --from fixes the model's sizes; drop {flags}.")
        model = load(args.source, dtype, param_dtype="float32", implementation=args.implementation)
        if model.config.vocab_size != BYTE_VOCAB_SIZE:
            raise ValueError(
                f"{args.source} has a vocabulary of {model.config.vocab_size:,} tokens; "
                f"only byte-level models, with {BYTE_VOCAB_SIZE}, can be trained by this command."
            )
        return model
    layers, width, head_size = (DEFAULT_SIZES | given).values()
    if width % head_size:
        raise ValueError(f"--width {width} must be a multiple of --head-size, {head_size}.")
    config = Config(
        version=7, vocab_size=BYTE_VOCAB_SIZE, num_layers=layers, width=width, head_size=head_size
    )
    return RWKV(config, dtype=dtype, implementation=args.implementation, rngs=nnx.Rngs(args.seed))


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collects Ctrl-C and SIGTERM: in mid-step the parameters are donated and cannot be saved."""
    received: list[signal.Signals] = []

    def defer(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_steps(trainer: "Trainer", tokens: np.ndarray, out: Path, args: argparse.Namespace) -> int:
    """Trains and saves, whatever ends the run. Returns the exit status."""
    from jax_rwkv.checkpoint._destination import free_name, save_somewhere
    from jax_rwkv.training._progress import Progress
    from jax_rwkv.training._text import random_batches

    batches = random_batches(tokens, args.batch_size, args.sequence_length, args.seed)
    progress = Progress(args.steps, args.batch_size * args.sequence_length)
    done, status, problem = 0, 0, ""
    with _deferred_signals() as received:
        try:
            while done < args.steps and not received:
                loss = trainer.step(next(batches))
                done += 1
                progress.record(done, loss)
        except FloatingPointError as error:
            status, problem = 1, f"training diverged: {error}. Try a lower --learning-rate"
        except BrokenPipeError:
            status, problem = 1, "the output was closed"
        if done < args.steps:
            if received:
                status, problem = 128 + received[0], f"received {received[0].name}"
            print(f"jax-rwkv train: stopped at step {done + 1}: {problem}.", file=sys.stderr)
            # An unfinished model never takes the place of a finished one.
            out = free_name(out.with_stem(f"{out.stem}-step{done}"))
        if done:
            report("saved", str(save_somewhere(trainer.model(), out, args.overwrite, warn)))
    return status


def _print_sample(model: "RWKV", tokens: np.ndarray, args: argparse.Namespace) -> None:
    from jax_rwkv.generation import Sampling, Session

    opening = tokens[: 4 * PROMPT_CHARACTERS].tobytes().decode(errors="ignore")
    prompt = (opening[:PROMPT_CHARACTERS] if args.data else "\n\ndef ").encode()
    sampling = Sampling(temperature=SAMPLE_TEMPERATURE, stop_tokens=())
    # A token at a time: the step compiles much faster than a sequence does.
    session = Session(model, seed=args.seed, prefill_size=1)
    (drawn,) = session.generate([prompt], SAMPLE_TOKENS, sampling)
    text = (prompt + bytes(drawn)).replace(b"\0", b"\n").decode(errors="replace")
    common.show("sample:\n" + text.strip("\n") + "\n")


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.training._optimizer import optimizer, schedule
    from jax_rwkv.training._trainer import Trainer

    out = _choose_out(args)
    tokens = _read_tokens(args)
    dtype = common.compute_dtype(args)
    model = _make_model(args, dtype)
    model.scan_layers = True
    config = model.config
    size = sum(parameter.size for parameter in jax.tree.leaves(model))
    rate = args.learning_rate or (
        RATE_TIMES_WIDTH / config.width * (FINE_TUNING_RATE_FRACTION if args.source else 1)
    )
    report(
        "model", f"RWKV-{config.version}, {config.num_layers} x {config.width}, {size:,} parameters"
    )
    report("device", f"{jax.devices()[0].device_kind}, computing in {dtype}")
    chosen, reason = default_implementation(config.head_size or 1, dtype)
    report("implementation", args.implementation or f"{chosen} ({reason})")
    report("training", f"{args.batch_size} x {args.sequence_length} tokens a step, rate {rate:.2g}")

    rates = schedule(rate, args.steps, min(WARMUP_STEPS, args.steps // 10))
    trainer = Trainer(model, optimizer(rates))
    status = _run_steps(trainer, tokens, out, args)
    if status == 0:
        _print_sample(trainer.model(), tokens, args)
    return status
