"""The steps of `jax-rwkv train`, and what is saved however they end."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from jax_rwkv._commands.common import report, warn
from jax_rwkv.checkpoint._destination import free_name, save_somewhere
from jax_rwkv.training._batches import Batches
from jax_rwkv.training._progress import Progress
from jax_rwkv.training._resume import Checkpoints
from jax_rwkv.training._trainer import Trainer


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


def run_steps(
    trainer: Trainer,
    batches: Batches,
    held_out: Batches | None,
    checkpoints: Checkpoints | None,
    out: Path,
    args: argparse.Namespace,
) -> int:
    """Trains and saves, whatever ends the run. Returns the exit status."""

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
    status, problem = 0, ""
    with _deferred_signals() as received:
        try:
            while done < args.steps and not received:
                loss = trainer.step(batches.random(args.seed, done))
                done += 1
                progress.record(done, loss)
                if done % args.checkpoint_every == 0 or done == args.steps or received:
                    keep()
                if (done % args.held_out_every == 0 or done == args.steps) and not received:
                    measure()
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
