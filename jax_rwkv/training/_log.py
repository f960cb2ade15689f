"""A run's figures, as JSON Lines and as TensorBoard events."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from jax_rwkv._extras import import_optional
from jax_rwkv.checkpoint import free_name

FILES = {"train": "metrics.jsonl", "eval": "eval.jsonl"}


class Log:
    """Appends to the files in `folder`, for a run that has done `start` steps."""

    def __init__(self, folder: Path, start: int) -> None:
        # SummaryWriter writes in a thread, and blocks for ever once a full disk has ended that.
        writers = import_optional("tensorboardX.event_file_writer", "--log")
        self._events = import_optional("tensorboardX.proto.event_pb2", "--log")
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        _rewind(folder / FILES["train"], start)
        _rewind(folder / FILES["eval"], start - 1)  # A run measures before its first step.
        self._writer = writers.EventsWriter(str(folder.resolve() / "events"), f".{time.time_ns()}")
        # TensorBoard then drops what an earlier attempt wrote from this step on.
        self._write(start + 1, session_log={"status": self._events.SessionLog.START})

    def record(self, kind: str, step: int, figures: Mapping[str, float]) -> None:
        with open(self._folder / FILES[kind], "a", encoding="utf-8") as file:
            print(json.dumps({"step": step, **figures}), file=file)
        values = [{"tag": f"{kind}/{name}", "simple_value": x} for name, x in figures.items()]
        self._write(step, summary={"value": values})

    def close(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # The run was told at the first failure.
            self._writer.close()

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(self._events.Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _rewind(path: Path, last: int) -> None:
    """Leaves the lines up to step `last`. A file that had more is kept, under a numbered name."""

    def is_kept(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and bool(json.loads(line)["step"] <= last)
        except (ValueError, KeyError, TypeError):  # Cut short by a kill, or not ours.
            return False

    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    kept = list(filter(is_kept, lines))
    if kept != lines:
        os.rename(path, free_name(path))
        path.write_bytes(b"".join(kept))
