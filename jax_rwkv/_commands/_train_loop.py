"""The steps of `jax-rwkv train`, and what is saved however they end."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from jax_rwkv._commands.common import report, warn
from jax_rwkv.checkpoint import free_name, save_somewhere
from jax_rwkv.data import Batches
from jax_rwkv.models import RWKV
from jax_rwkv.training import Checkpoints, Progress, Trainer, _processes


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


@contextlib.contextmanager
def _closed_output_as_signal(received: list[signal.Signals]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        received.append(signal.SIGPIPE)


def run_steps(
    trainer: Trainer,
    batches: Batches,
    held_out: Batches | None,
    checkpoints: Checkpoints | None,
    out: Path,
    args: argparse.Namespace,
) -> tuple[int, RWKV]:
    """Trains and saves, whatever ends the run. Returns the exit status and the model."""

    def measure() -> None:
        if held_out:
            report("held-out loss", f"{trainer.evaluate(held_out.in_order()):.4f} at step {done}")

    def keep() -> None:
        try:
            if checkpoints:
                checkpoints.save(done, trainer)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as either.
            warn(f"step {done} is not in {args.checkpoints}, and training goes on: {error}")

    done = checkpoints.restore(trainer) if checkpoints else 0
    if done:
        report("resumed", f"from step {done} in {args.checkpoints}")
    measure()
    progress = Progress(args.steps, args.batch_size * args.sequence_length, first_step=done + 1)
    status, problem, stop = 0, "", 0
    with _deferred_signals() as received:
        try:
            while done < args.steps and not stop:
                loss = trainer.step(batches.random(args.seed, done))
                done += 1
                with _closed_output_as_signal(received):
                    progress.record(done, loss)
                stop = _processes.highest(received[0] if received else 0)
                if done % args.checkpoint_every == 0 or done == args.steps or stop:
                    keep()
                if (done % args.held_out_every == 0 or done == args.steps) and not stop:
                    with _closed_output_as_signal(received):
                        measure()
        except FloatingPointError as error:
            status, problem = 1, f"training diverged: {error}. Try a lower --learning-rate"
        if done < args.steps:
            if stop == signal.SIGPIPE:
                status, problem = 1, "the output was closed"
            elif stop:
                status, problem = 128 + stop, f"received {signal.Signals(stop).name}"
            print(f"jax-rwkv train: stopped at step {done + 1}: {problem}.", file=sys.stderr)
            # An unfinished model never takes the place of a finished one.
            out = free_name(out.with_stem(f"{out.stem}-step{done}"))
        model = trainer.model()  # All processes take part in gathering it.
        if done and jax.process_index() == 0:
            report("saved", str(save_somewhere(model, out, args.overwrite, warn)))
    return status, model
