"""The loading benchmark runs, and checks what it loaded."""

import importlib
import json
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tiny_file_is_written_timed_and_removed(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    importlib.import_module("benchmarks.loading").main(
        ["--tiny", "--shards=3", f"--folder={tmp_path}"]
    )
    row, eight_bit = map(json.loads, capsys.readouterr().out.splitlines())
    assert row["error"] == 0 < eight_bit["error"] < 0.02
    assert eight_bit["model_gb"] < row["model_gb"] < row["file_gb"]
    assert not list(tmp_path.iterdir())
