"""Progress of long jobs: tqdm's bar on a terminal, and plain lines in a log."""

import sys
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 5.0


class _Lines(tqdm):  # type: ignore[misc]
    _shown: int | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n not in (self.initial, self._shown):
            self._shown = self.n
            width = None if self.bar_format else 0  # 0 drops the bar, but also a layout.
            print(
                self.format_meter(**self.format_dict | {"ncols": width}), file=self.fp, flush=True
            )

    def close(self) -> None:
        if not self.disable:
            try:
                if self.format_dict["elapsed"] >= self.delay:
                    self.display()
            finally:
                self.delay: float = float("inf")  # Or tqdm would end its bar with a blank line.
                super().close()


def progress_bar(total: int | None, **options: Any) -> tqdm:
    """Takes tqdm's options. Without a terminal, prints a line every few seconds and at the end."""
    stream = options.setdefault("file", sys.stderr)
    if stream.isatty():
        return tqdm(total=total, **{"dynamic_ncols": True} | options)
    plain = {"mininterval": SECONDS_BETWEEN_LINES, "miniters": 1}
    return _Lines(total=total, **plain | options)
