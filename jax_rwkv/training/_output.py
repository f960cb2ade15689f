"""What a run tells its user. No failure to do so may cost the model."""

import contextlib
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

from jax_rwkv._progress import progress_bar

Writer = Callable[[str], None]


class Output:
    """Sends lines to `report` and warnings to `warn`, and with `progress` shows the steps.

    Of several processes, only the first reports.
    """

    def __init__(
        self, report: Writer = print, warn: Writer = warnings.warn, *, progress: bool = True
    ) -> None:
        self._report, self._warn, self._progress = report, warn, progress
        self._bar: tqdm | None = None
        self._losses: list[float] = []
        self._speeds: list[float] = []
        self.closed = False  # As `head` leaves a pipe.

    @property
    def shows_progress(self) -> bool:
        return self._progress and jax.process_index() == 0

    def report(self, label: str, text: str) -> None:
        self._say(f"{label + ':':<16}" + text.replace("\n", "\n" + " " * 16))

    def warn(self, message: str) -> None:
        with self._writing(), tqdm.external_write_mode():
            self._warn(message)

    def step(self, step: int, steps: int, loss: float, tokens: int, seconds: float) -> None:
        """Shows the first step, and after it the means since the last that was shown."""
        if not self.shows_progress:
            return
        with self._writing():
            if self._bar is None:
                self._say(f"step {step}/{steps}  loss {loss:.3f}  compiled in {seconds:.0f} s")
                bar = "  {bar}" * sys.stdout.isatty()
                layout = "step {n}/{total}  {desc}  {remaining} left" + bar
                self._bar = progress_bar(steps, initial=step, file=sys.stdout, bar_format=layout)
                return
            self._losses.append(loss)
            self._speeds.append(tokens / seconds)
            loss, speed = statistics.fmean(self._losses), statistics.harmonic_mean(self._speeds)
            self._bar.set_description_str(f"loss {loss:.3f}  {speed:,.0f} tokens/s", refresh=False)
            if self._bar.update():
                self._losses, self._speeds = [], []

    def end_steps(self) -> None:
        bar, self._bar, self._losses, self._speeds = self._bar, None, [], []
        if bar is not None:
            with self._writing():
                bar.close()

    def _say(self, line: str) -> None:
        if jax.process_index() == 0:
            with self._writing(), tqdm.external_write_mode():
                self._report(line)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # A full disk, or a terminal that is gone.
            self.closed |= isinstance(error, BrokenPipeError)
