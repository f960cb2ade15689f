"""The loop of steps, with its checkpoints, log and measurements."""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax.typing import ArrayLike

from jax_rwkv.data import Batch
from jax_rwkv.nn import checked_size
from jax_rwkv.training import _processes
from jax_rwkv.training._checkpoints import Checkpoints
from jax_rwkv.training._evaluation import Evaluation
from jax_rwkv.training._log import Log
from jax_rwkv.training._output import Output
from jax_rwkv.training._trainer import Trainer

NO_BATCH = 1000  # Processes agree to stop by a number: a signal's, or this.
# Windows has neither.
SIGPIPE, SIGHUP = getattr(signal, "SIGPIPE", 13), getattr(signal, "SIGHUP", 0)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How many steps a run has done. If it stopped short: why, and by which signal, if any."""

    step: int
    problem: str | None = None
    signal: int | None = None


class _Queued(NamedTuple):
    loss: Any
    norm: Any
    tokens: int
    position: Any


def run(
    trainer: Trainer,
    batches: Iterable[Batch | ArrayLike],
    steps: int,
    *,
    checkpoints: Checkpoints | None = None,
    checkpoint_every: int = 100,
    log: str | os.PathLike[str] | None = None,
    rate: Callable[[int], Any] | None = None,
    measure: Callable[[Any], Evaluation] | None = None,
    measure_every: int = 500,
    at_end: Callable[[Outcome], None] | None = None,
    output: Output | None = None,
) -> Outcome:
    """Takes `trainer` to step `steps`, from the latest of `checkpoints` if there is one.

    Ctrl-C, SIGTERM, SIGHUP, a bad batch or a loss that is not finite stop it between two steps.

    Args:
      batches: a `data.Loader`, whose position is kept. Of any other, a resumed run skips as many
        as it has used.
      log: a folder for metrics.jsonl, eval.jsonl and TensorBoard's events.
      rate: the optimiser's schedule, for the log.
      measure: is given the model before the first step, every `measure_every`, and after the last.
      at_end: is called however the run ends, while signals are still held back: a place to save.
      output: where messages go; by default they are printed.
    """
    counts = {"steps": steps, "checkpoint_every": checkpoint_every, "measure_every": measure_every}
    for name, count in counts.items():
        checked_size("run", name, count)
    output, saved = output or Output(), checkpoints.restore(trainer) if checkpoints else None
    done = saved.step if saved else 0
    if checkpoints and saved:
        for name in checkpoints.damaged:
            output.warn(
                f"a later checkpoint is damaged, and was moved to {checkpoints.folder / name}."
            )
        output.report("resumed", f"from step {done} in {checkpoints.folder}")
    feed = _Feed(trainer, batches, done, saved.position if saved else None)

    with contextlib.ExitStack() as stack:
        books = _Books(trainer, checkpoints, log, done, measure, output)
        stack.callback(books.close)
        books.measure(done)
        received = stack.enter_context(_deferred_signals())
        stop = _processes.highest(feed.fetch() if done < steps else 0)
        problem, since = None, time.perf_counter()
        stack.enter_context(trainer._halting())

        def begin(step: int) -> tuple[_Queued, int]:
            """Queues a step, and fetches the next batch while the device works."""
            loss, tokens = trainer.step(feed.batch), feed.batch.tokens[:, 1:].size
            begun = _Queued(loss, trainer.gradient_norm, tokens * trainer.share[1], feed.position())
            return begun, agreed(feed.fetch() if step < steps else 0)

        def agreed(stop: int) -> int:
            return _processes.highest(stop or next(iter(received), output.closed * SIGPIPE))

        following, first = None, done
        while following or (done < steps and not stop):
            current, stop = (following, stop) if following else begin(done + 1)
            # The device would idle while the host queues a step, so one is queued ahead. But the
            # first is shown at once, and a checkpoint or a measurement needs its own step's values.
            is_needed = not ((done + 1) % checkpoint_every and (done + 1) % measure_every)
            if stop or is_needed or done in (first, steps - 1):
                following = None
            else:
                following, stop = begin(done + 2)
            rates = {"rate": float(rate(done))} if rate and log else {}
            loss, norm = float(current.loss), float(current.norm)
            if not (math.isfinite(loss) and math.isfinite(norm)):
                problem = (
                    f"training diverged: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
                    "Try a lower --learning-rate"
                )
                break
            done, now = done + 1, time.perf_counter()
            seconds, since = now - since, now
            output.step(done, steps, loss, current.tokens, seconds)
            speed = {"gradient_norm": norm, "tokens_per_second": current.tokens / seconds}
            books.record("train", done, {"loss": loss, **rates, **speed})
            if following:
                continue
            stop = agreed(stop)
            if done == steps or stop:
                output.end_steps()
            if done % checkpoint_every == 0 or done == steps or stop:
                books.keep(done, current.position)
            if (done % measure_every == 0 or done == steps) and not stop:
                books.measure(done)
            since = time.perf_counter()
        output.end_steps()

        if problem or done >= steps:
            outcome = Outcome(done, problem)
        elif stop == NO_BATCH:
            outcome = Outcome(done, feed.problem)
        elif stop == SIGPIPE:
            outcome = Outcome(done, "the output was closed")
        else:
            outcome = Outcome(done, f"received {signal.Signals(stop).name}", stop)
        if at_end:
            at_end(outcome)
    return outcome


class _Feed:
    """Holds the next batch, checked."""

    batch: Batch

    def __init__(self, trainer: Trainer, batches: Any, done: int, position: Any) -> None:
        self._trainer, self._batches = trainer, batches
        seeks = position is not None and hasattr(batches, "seek")
        if seeks:
            batches.seek(position)
        self._iterator = itertools.islice(batches, 0 if seeks else done, None)
        self.problem = "another process has no next batch; its output says why"

    def position(self) -> Any:
        return self._batches.position if hasattr(self._batches, "seek") else None

    def fetch(self) -> int:
        try:
            self.batch = self._trainer._checked(next(self._iterator))
        except StopIteration:
            self.problem = "the batches ran out"
        except (OSError, ValueError) as error:
            self.problem = f"the next batch is bad: {str(error).rstrip('.')}"
        else:
            return 0
        return NO_BATCH


class _Books:
    """What a run writes down. Training goes on if that fails."""

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints | None,
        log: str | os.PathLike[str] | None,
        start: int,
        measure: Callable[[Any], Evaluation] | None,
        output: Output,
    ) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._measure, self._output = measure, output
        self._log = _processes.on_first(lambda: None if log is None else Log(Path(log), start))

    def record(self, kind: str, step: int, figures: dict[str, float]) -> None:
        try:
            if self._log:
                self._log.record(kind, step, figures)
        except OSError as error:
            self._output.warn(f"the log ends before step {step}, and training goes on: {error}")
            self.close()

    def keep(self, step: int, position: Any) -> None:
        if self._checkpoints is None:
            return
        try:
            self._checkpoints.save(step, self._trainer, position)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as either.
            folder = self._checkpoints.folder
            self._output.warn(f"step {step} is not in {folder}, and training goes on: {error}")

    def measure(self, step: int) -> None:
        if self._measure is None:
            return
        result = self._measure(self._trainer.model())
        others = f"perplexity {result.perplexity:.4g}, {result.bits_per_byte:.4f} bits per byte"
        self._output.report("held-out loss", f"{result.loss:.4f} at step {step} ({others})")
        self.record("eval", step, dataclasses.asdict(result))

    def close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects the signals that end a run: in mid-step the parameters cannot be saved."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        received.append(number)
        if number != SIGHUP:  # Which a closing terminal and its shell both send.
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if SIGHUP and signal.getsignal(SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, defer) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
