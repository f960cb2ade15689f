"""The lines that a training run prints as it goes."""

import statistics
import time

SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """Prints the first and last steps, and between them the mean loss every few seconds."""

    def __init__(self, steps: int, tokens_per_step: int, first_step: int) -> None:
        self._first_step, self._steps = first_step, steps
        self._tokens_per_step = tokens_per_step
        self._losses: list[float] = []
        self._since = time.perf_counter()

    def record(self, step: int, loss: float) -> None:
        self._losses.append(loss)
        now = time.perf_counter()
        elapsed = now - self._since
        if step not in (self._first_step, self._steps) and elapsed < SECONDS_BETWEEN_LINES:
            return
        if step == self._first_step:
            speed = f"compiled in {elapsed:.0f} s"
        else:
            seconds_per_step = elapsed / len(self._losses)
            minutes, seconds = divmod(round((self._steps - step) * seconds_per_step), 60)
            rate = self._tokens_per_step / seconds_per_step
            speed = f"{rate:,.0f} tokens/s  {minutes}:{seconds:02} left"
        counter = f"{step:>{len(str(self._steps))}}/{self._steps}"
        print(f"step {counter}  loss {statistics.fmean(self._losses):.3f}  {speed}", flush=True)
        self._losses, self._since = [], now
