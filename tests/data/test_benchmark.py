"""The stages of `python -m benchmarks.data` run."""

import importlib
import json
from pathlib import Path


def test_each_stage_reports_the_tokens_of_the_records(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    benchmark = importlib.import_module("benchmarks.data")
    benchmark.write_records(tmp_path / "data.jsonl", 1e5)
    lines = (tmp_path / "data.jsonl").read_text().splitlines()
    size = sum(len(json.loads(line)["text"].encode()) for line in lines)
    for stage in benchmark.STAGES:
        assert benchmark.measure(stage, tmp_path, "bytes").startswith(f"{size:,} | {stage} |")
