"""The benchmark of generation runs, and what it compares draws the same tokens."""

import json
import runpy
from pathlib import Path


def test_a_tiny_model_is_measured(tmp_path, monkeypatch, quick_compilation):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    out = tmp_path / "generation.json"
    runpy.run_module("benchmarks.generation")["main"](["--tiny", f"--out={out}"])
    rows = json.loads(out.read_text())["rows"]
    assert all(row["value"] > 0 for row in rows)
    assert [row["same_tokens"] for row in rows if row["same_tokens"] is not None] == [1] * 4
    assert [row["unit"] for row in rows[-3:]] == ["ms", "ms", "new tokens/s"]
